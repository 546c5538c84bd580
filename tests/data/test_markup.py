import pytest

from evalray.errors import InputError
from tests.data.making import archive

WORD = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("<title>T</title><style>p{}</style><nav>Home</nav><script>x</script><!--c-->a", "a"),
        (
            "<h1>A</h1><p><b>T</b>he <i>old</i>\n  ferry &amp; <a>I</a>.<p>B",
            "A\n\nThe old ferry & I.\n\nB",
        ),
        ("<p>one<br>\ntwo<br/><br/>three</p>", "one\ntwo\n\nthree"),
        ("<ul><li>a<li>b</ul><table><tr><td>c<td>d<tr><td>e</table>", "a\nb\n\nc d\ne"),
        ("<pre>if a:\n    <b>b</b></pre>", "if a:\n    b"),
        ("<ruby>船<rp>(</rp><rt>ふね</rt><rp>)</rp></ruby>が", "船が"),
        (
            'the <span epub:type="pagebreak">7</span>old<a epub:type="noteref">1</a> one',
            "the old one",
        ),
        ('<title/><span role="doc-pagebreak">never closed at all', "never closed at all"),
        ("<center>a</center><center><![CDATA[b]]></center>", "a\nb"),
        pytest.param("<font>a " * 1500, " ".join("a" * 1500), id="deep"),
    ],
)
def test_html(texts, html, text):
    assert texts("a.html", html) == [text]


@pytest.mark.parametrize(
    ("declared", "saved", "text"),
    [("iso-8859-2", "iso-8859-2", "šest"), ("ISO-8859-1", "cp1252", "it’s"), ("gbk", "utf-8", "é")],
)
def test_a_page_may_declare_its_encoding(texts, declared, saved, text):
    assert texts("a.htm", f'<meta charset="{declared}"><p>{text}'.encode(saved)) == [text]


def epub(locked, second="<p>Two.</p>"):
    items = {"b": "text/a%202.xhtml", "a": "../z.xhtml", "toc": "toc.xhtml"}
    manifest = "".join(
        f'<item id="{name}" href="{href}" media-type="application/xhtml+xml"/>'
        for name, href in items.items()
    )
    return archive(
        {
            "META-INF/container.xml": '<container><rootfile full-path="b/p.opf"/></container>',
            "META-INF/encryption.xml": f'<e><CipherReference URI="{locked}"/></e>',
            "b/p.opf": f'<package xmlns="http://www.idpf.org/2007/opf"><manifest>{manifest}'
            '</manifest><spine><itemref idref="a"/><itemref idref="b"/></spine></package>',
            "b/text/a 2.xhtml": second,
            "b/toc.xhtml": "Contents",
            "z.xhtml": '<?xml version="1.0"?><html><head><title/></head><p>Oné.</p></html>',
        }
    )


def test_an_epub_is_read_in_the_order_of_its_spine_unless_that_is_encrypted(texts):
    assert texts("a.epub", epub("b/font.otf")) == ["Oné.\n\nTwo."]
    with pytest.raises(InputError, match=r"a\.epub is encrypted"):
        texts("a.epub", epub("b/text/a%202.xhtml"))


def docx(body):
    note = '<w:footnote w:id="2"><w:p><w:r><w:t>A note.</w:t></w:r></w:p></w:footnote>'
    return archive(
        {
            "word/document.xml": f"<w:document {WORD}><w:body>{body}</w:body></w:document>",
            "word/footnotes.xml": f"<w:footnotes {WORD}>{note}</w:footnotes>",
        }
    )


def test_a_word_file_has_its_changes_accepted_and_its_tables_and_notes_read(texts):
    body = (
        "<w:p><w:r><w:t>The </w:t></w:r><w:del><w:r><w:delText>new</w:delText></w:r></w:del>"
        '<w:ins><w:r><w:t>old</w:t></w:r></w:ins><w:r><w:footnoteReference w:id="2"/></w:r>'
        "<w:r><w:t> fer</w:t></w:r><w:r><w:t>ry</w:t><w:br/><w:t>left.</w:t></w:r></w:p>"
        "<w:tbl><w:tr><w:tc><w:p><w:r><w:t>A cell.</w:t></w:r></w:p></w:tc></w:tr></w:tbl>"
    )
    assert texts("a.docx", docx(body)) == ["The old ferry\nleft.\n\nA cell.\n\nA note."]
    with pytest.raises(InputError, match=r"a\.docx has no text"):
        texts("a.docx", docx("<w:p/>"))

// Searching the samples by the rule of the metrics, and finding the hits again in a text.

function searcher(data) {
  // The table has every character of this page, and their look-alikes.
  const plain = (character) => (/[\p{L}\p{N}]/u.test(character) ? character.toLowerCase() : "");
  const letters = (text) => text.normalize("NFKD").replace(/[^a-z0-9]/gu, (one) => data.foldings[one] ?? plain(one));
  const prepared = new Map();

  return (typed) => {
    if (!typed) return { matches: () => true, hits: () => [] };
    // Punctuation alone folds to nothing, so it is looked for as it stands.
    const read = letters(typed) ? letters : String;
    if (!prepared.has(read)) prepared.set(read, data.strings.map(read));
    const query = read(typed);
    const found = prepared.get(read).map((text) => text.includes(query));
    const holds = (cell) => found[cell.text] || cell.shaded?.some((one) => found[one.detail?.text]);
    // Only what the sample's view shows is searched, so every match has a hit to point at.
    const matches = (sample) => read(sample.id).includes(query) || Object.values(sample.cells).some(holds);

    function hits(characters) {
      const pieces = characters.map((one) => read(one));
      const owners = pieces.flatMap((piece, at) => Array(piece.length).fill(at));
      const [whole, spans] = [pieces.join(""), []];
      for (let at = whole.indexOf(query); at >= 0; at = whole.indexOf(query, at + query.length)) {
        let end = owners[at + query.length - 1] + 1;
        while (/\p{M}/u.test(characters[end] ?? "")) end++;
        spans.push([owners[at], end]);
      }
      return spans;
    }
    return { matches, hits };
  };
}

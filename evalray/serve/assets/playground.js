// Every method answers the same prompt with the same seed. Text is only ever set as text.

const CHECK_EVERY_MS = 500;
const $ = (id) => document.getElementById(id);
let running = null;

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  if ($("key").value) headers.Authorization = `Bearer ${$("key").value.trim()}`;
  const method = body ? "POST" : "GET";
  const response = await fetch(`v1/${path}`, { method, headers, body: JSON.stringify(body), signal });
  if (response.ok) return response;
  if (response.status === 401) $("key-field").hidden = false;
  const problem = await response.json().catch(() => null);
  const message = problem?.error?.message ?? `The server answered ${response.status}.`;
  throw new Error(response.status === 401 ? "Enter this server's API key." : message);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection ended before the reply did.");
    const whole = (rest + value).split("\n\n");
    rest = whole.pop();
    for (const data of whole.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

const counted = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

class Answer {
  text = "";
  quotes = [];

  constructor(model) {
    this.model = model;
    this.card = $("answer").content.firstElementChild.cloneNode(true);
    this.card.querySelector("h2").textContent = model;
  }

  say(part, words, isBad = false) {
    const element = this.card.querySelector(part);
    element.textContent = words;
    element.classList.toggle("bad", isBad);
  }

  async write(path, request, signal) {
    this.say(".verdict", "Writing…");
    try {
      await this.follow(await call(path, { ...request, model: this.model }, signal));
    } catch (error) {
      this.say(".ending", signal.aborted ? "Stopped." : error.message, !signal.aborted);
    }
    await this.checking;
    if (this.text) await this.check();
    else this.say(".verdict", "No text to check");
  }

  async follow(response) {
    let [reason, checked] = [null, performance.now()];
    for await (const { choices: [choice], usage } of events(response)) {
      if (usage) {
        const ending = { length: "cut at the limit", content_filter: "refused" }[reason] ?? "finished";
        this.say(".ending", `${counted(usage.completion_tokens, "token")}, ${ending}`);
        continue;
      }
      const piece = choice.delta ?? choice;
      reason = choice.finish_reason;
      if (piece.reasoning_content) {
        this.card.querySelector("details").hidden = false;
        this.card.querySelector(".thinking").append(piece.reasoning_content);
      }
      this.text += piece.content ?? piece.text ?? "";
      this.draw();
      if (!this.checking && performance.now() - checked > CHECK_EVERY_MS) {
        checked = performance.now();
        this.checking = this.check().finally(() => (this.checking = null));
      }
    }
  }

  async check() {
    try {
      const request = { text: this.text, min_words: $("words").valueAsNumber };
      const found = await (await call("check", request)).json();
      this.quotes = found.quotes;
      const longest = `Longest quote: ${counted(found.longest_quote, "word")}`;
      const near = found.near_quote > found.longest_quote ? [`Near-verbatim: ${counted(found.near_quote, "word")}`] : [];
      this.say(".verdict", [longest, ...near, ...found.warnings].join(". "), found.quotes.length > 0);
    } catch (error) {
      // Unmarked text must not pass for clean text.
      this.say(".verdict", `Not checked. ${error.message}`, true);
    }
    this.draw();
  }

  draw() {
    // The server counts code points, and JavaScript's strings do not.
    const characters = [...this.text];
    const between = (start, end) => characters.slice(start, end).join("");
    const parts = [];
    let at = 0;
    for (const { start, end, words, document: source } of this.quotes) {
      if (end <= at) continue;
      const mark = document.createElement("mark");
      mark.textContent = between(Math.max(at, start), end);
      mark.title = `${counted(words, "word")} from ${source}`;
      parts.push(between(at, start), mark);
      at = end;
    }
    this.card.querySelector(".text").replaceChildren(...parts, between(at));
  }
}

async function freshAnswers() {
  try {
    const { data } = await (await call("models")).json();
    const answers = data.map(({ id }) => new Answer(id));
    $("answers").replaceChildren(...answers.map(({ card }) => card));
    $("notice").textContent = "";
    return answers;
  } catch (error) {
    $("notice").textContent = error.message;
    return [];
  }
}

async function generate() {
  const [path, prompt] = [$("mode").value, $("prompt").value];
  const request = {
    ...(path === "completions" ? { prompt } : { messages: [{ role: "user", content: prompt }] }),
    max_tokens: $("tokens").valueAsNumber,
    temperature: $("temperature").valueAsNumber,
    seed: Math.floor(Math.random() * 2 ** 31),
    stream: true,
    stream_options: { include_usage: true },
  };
  running = new AbortController();
  $("run").textContent = "Stop";
  const answers = await freshAnswers();
  await Promise.all(answers.map((answer) => answer.write(path, request, running.signal)));
  running = null;
  $("run").textContent = "Generate";
}

$("form").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) running.abort();
  else generate();
});
$("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("form").requestSubmit();
});
freshAnswers();

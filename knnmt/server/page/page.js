// Text reaches the page only as text nodes, never as markup.

const SEARCH_LIMIT = 20;
const LEAST_VOTE = 0.005; // less would read as 0%
const $ = (id) => document.getElementById(id);
const percent = (share) => `${Math.round(100 * share)}%`;

let key = "";
let rights = {};
let languages = {};
let shown = null; // the explanation on the page
let searched = null; // the query whose pairs are on the page
let translating = new AbortController();

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

async function ask(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const method = body ? "POST" : "GET";
  const response = await fetch(path, { method, headers, signal, body: JSON.stringify(body) });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

function say(message, isError = false) {
  $("status").textContent = message;
  $("status").classList.toggle("error", isError);
  if (message) $("status").scrollIntoView({ block: "nearest" });
}

async function reporting(action) {
  try {
    await action();
  } catch (error) {
    if (error.name === "AbortError") return;
    say(error instanceof TypeError ? "The server does not answer." : error.message, true);
  }
}

async function learnRights() {
  rights = await ask("rights");
  $("key-form").hidden = !rights.has_keys;
  $("correct-form").hidden = !rights.edit;
  $("memory").hidden = !rights.read;
  let note = key ? "The server does not know this key." : "This server needs a key.";
  if (rights.translate) note = "You can translate. The admin key also opens the memory.";
  if (rights.read) note = `You can translate, and ${rights.edit ? "change" : "read"} the memory.`;
  $("key-note").textContent = note;
}

async function translate(q) {
  translating.abort();
  const { signal } = (translating = new AbortController());
  const [plain, explanation] = await Promise.all([
    ask("translate", { q, use_memory: false }, signal),
    ask("explain", { q }, signal),
  ]);
  shown = explanation;
  $("plain").textContent = plain.translatedText;
  $("correction").value = shown.translation;
  $("mixed").replaceChildren(...shadedWords());
  const reused = shown.reused ? "This translation is stored as it is. " : "";
  $("mixed-note").textContent = `${reused}Choose a word to see why. Arrow keys move.`;
  $("evidence").hidden = true;
  $("result").hidden = false;
}

function shadedWords() {
  const characters = Array.from(shown.translation); // the server counts code points
  const parts = [];
  let done = 0;
  for (const word of shown.words) {
    const text = characters.slice(word.start, word.end).join("");
    const title = `${percent(word.memory_share)} from the memory`;
    const button = element("button", { title, tabIndex: done ? -1 : 0, ariaPressed: false }, text);
    button.style.setProperty("--share", percent(word.memory_share));
    button.onclick = () => choose(button, word);
    parts.push(characters.slice(done, word.start).join(""), button);
    done = word.end;
  }
  return [...parts, characters.slice(done).join("")];
}

// The words are one tab stop.
function moveAmongWords(event) {
  const words = [...$("mixed").children];
  const at = words.indexOf(event.target);
  const step = getComputedStyle($("mixed")).direction === "rtl" ? -1 : 1;
  const places = { ArrowLeft: at - step, ArrowRight: at + step, Home: 0, End: words.length - 1 };
  const next = words[places[event.key]];
  if (!next || event.altKey) return;
  event.preventDefault();
  next.focus();
  next.click();
}

function choose(button, word) {
  for (const each of $("mixed").children) {
    each.ariaPressed = each === button;
    each.tabIndex = each === button ? 0 : -1;
  }
  const all = shown.sentences.flatMap((sentence) => sentence.tokens);
  const pairs = neighborsByPair(word.tokens.map((number) => all[number]));
  let note = "Stored sentences that voted for it:";
  if (!pairs.length) note = "No stored sentence voted for it.";
  if (!rights.read) note = rights.has_keys ? "Its stored sentences take the admin key." : "";
  $("evidence-title").replaceChildren(
    element("bdi", {}, `“${button.textContent}”`),
    `: ${button.title}`,
  );
  $("evidence-note").textContent = note;
  $("neighbors").replaceChildren(...pairs.map((pair) => pairItem(pair, "source")));
  $("evidence").hidden = false;
}

// A word's tokens often come from the same pair. `vote` is the pair's mean share of their votes.
function neighborsByPair(tokens) {
  const pairs = new Map();
  for (const neighbor of tokens.flatMap((token) => token.neighbors)) {
    if (neighbor.target === null) continue; // an imported entry has no text
    const name = JSON.stringify([neighbor.store, neighbor.source, neighbor.target, neighbor.context]);
    if (!pairs.has(name)) pairs.set(name, { ...neighbor, vote: 0, marked: new Set() });
    const pair = pairs.get(name);
    pair.vote += neighbor.weight / tokens.length;
    for (let at = neighbor.start; at < neighbor.end; at++) pair.marked.add(at);
  }
  const ranked = [...pairs.values()].sort((first, second) => second.vote - first.vote);
  return ranked.filter((pair) => pair.vote >= LEAST_VOTE);
}

function withMarks(text, marked = new Set()) {
  const runs = [];
  Array.from(text).forEach((character, at) => {
    if (runs.at(-1)?.isMarked !== marked.has(at)) runs.push({ isMarked: marked.has(at), text: "" });
    runs.at(-1).text += character;
  });
  return runs.map((run) => (run.isMarked ? element("mark", {}, run.text) : run.text));
}

function pairItem(pair, focusAfterRemoval) {
  const vote = pair.vote === undefined ? "" : `${percent(pair.vote)} of the vote`;
  const kind = pair.synthetic && "synthetic";
  const details = [vote, pair.context, pair.origin, kind, pair.date?.slice(0, 10)].filter(Boolean);
  const text = element(
    "div",
    {},
    element("p", { dir: "auto", lang: languages.source }, pair.source),
    element("p", { dir: "auto", lang: languages.target }, ...withMarks(pair.target, pair.marked)),
    element("p", { className: "note" }, details.join(" · ")),
  );
  const item = element("li", {}, text);
  if (rights.edit && (pair.store ?? rights.store) === rights.store) {
    const onclick = () => reporting(() => remove(pair, focusAfterRemoval));
    item.append(element("button", { onclick, ariaLabel: `Remove: ${pair.target}` }, "Remove"));
  }
  return item;
}

async function remove({ source, target, context }, focusAfter) {
  if (!confirm(`Remove this pair from the memory?\n\n${source}\n${target}`)) return;
  const { removed } = await ask("pairs/remove", { pairs: [{ source, target, context }] });
  await refresh();
  $(focusAfter).focus();
  say(removed ? "Removed from the memory." : "That pair had already gone.");
}

async function search(q) {
  const { pairs, more } = await ask(`pairs?${new URLSearchParams({ q, limit: SEARCH_LIMIT })}`);
  searched = q;
  $("found").replaceChildren(...pairs.map((pair) => pairItem(pair, "query")));
  const count = `${pairs.length} ${pairs.length === 1 ? "pair" : "pairs"}.`;
  $("found-note").textContent = more ? `The newest ${count}` : count;
}

async function refresh() {
  if (shown) await translate(shown.source);
  if (searched !== null && rights.read) await search(searched);
}

function onSubmit(id, action) {
  $(id).onsubmit = (event) => {
    event.preventDefault();
    reporting(action);
  };
}

onSubmit("key-form", async () => {
  key = $("key").value.trim();
  say("");
  await learnRights();
  await refresh();
});

onSubmit("translate-form", async () => {
  say("Translating…");
  await translate($("source").value.trim());
  say("");
});

onSubmit("correct-form", async () => {
  const pair = { source: shown.source, target: $("correction").value.trim() };
  const { blank } = await ask("pairs", { pairs: [pair] });
  if (blank) throw new Error("A blank translation cannot be saved.");
  await refresh();
  $("source").focus();
  say("Saved. Now try a similar sentence.");
});

onSubmit("search-form", () => search($("query").value.trim()));

$("mixed").onkeydown = moveAmongWords;
for (const area of document.querySelectorAll("textarea")) {
  area.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    area.form.requestSubmit();
  };
}

reporting(async () => {
  const [[source, target]] = await Promise.all([ask("languages"), learnRights()]);
  languages = { source: source.code, target: target.code };
  $("languages").textContent = `${source.name} to ${target.name}`;
  $("source").lang = source.code;
  for (const id of ["plain", "mixed", "correction"]) $(id).lang = target.code;
});

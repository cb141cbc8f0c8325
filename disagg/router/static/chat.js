// The conversation, and the form that adds to it.

const NEAR_THE_END_PX = 48;

let turns = [];
let underWay = null; // the AbortController of the reply that is being written

function requestFor(question) {
  const system = byId("system").value.trim();
  const number = (id) => (byId(id).value === "" ? undefined : byId(id).valueAsNumber);
  // A message that got no answer is left out, since many templates insist that the two sides take turns.
  const earlier = turns.filter((turn) => turn.answer.trim()).flatMap((turn) => [
    { role: "user", content: turn.question },
    { role: "assistant", content: turn.answer },
  ]);
  return {
    messages: [...(system ? [{ role: "system", content: system }] : []), ...earlier, { role: "user", content: question }],
    temperature: number("temperature"),
    max_completion_tokens: number("max-tokens"),
  };
}

async function ask(question) {
  const request = requestFor(question);
  const turn = new Turn(question, () => {
    if (!byId("composer").reportValidity()) return;
    turns.pop().element.remove();
    ask(question);
  });
  const { signal } = (underWay = new AbortController());
  turns.push(turn);
  byId("turns").append(turn.element);
  showControls();
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
  byId("message").focus();
  announce("Waiting for the reply.");
  try {
    const reply = await startReply(request, signal);
    keepingUp(() => turn.begin(reply));
    let frame = null; // tokens can come faster than the page can be laid out, so they are drawn once a frame
    for await (const chunk of reply.chunks) {
      turn.add(chunk);
      frame ??= requestAnimationFrame(() => {
        frame = null;
        keepingUp(() => turn.draw());
      });
    }
    keepingUp(() => announce(turn.end(false)));
  } catch (error) {
    keepingUp(() => (signal.aborted ? announce(turn.end(true)) : turn.fail(error.message)));
  } finally {
    underWay.abort(); // whatever went wrong here, the workers should not go on
    underWay = null;
    showControls();
  }
}

/** Follow a growing reply, unless the reader has scrolled away from it. */
function keepingUp(change) {
  const scroller = byId("scroller");
  const atTheEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_THE_END_PX;
  change();
  if (atTheEnd) scroller.scrollTop = scroller.scrollHeight;
}

/** A screen reader hears a reply once, whole, and not token by token. */
function announce(text) {
  byId("announcer").textContent = text;
}

function showControls() {
  byId("welcome").hidden = turns.length > 0;
  byId("clear").disabled = turns.length === 0;
  // One button does both, so that it keeps the focus.
  setText(byId("send"), underWay ? "Stop" : "Send");
  byId("send").classList.toggle("stop", underWay !== null);
}

function showOptions(shown) {
  byId("options").hidden = !shown;
  byId("show-options").ariaExpanded = String(shown);
}

function fitMessage() {
  byId("message").style.height = "auto";
  byId("message").style.height = `${byId("message").scrollHeight}px`;
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const question = byId("message").value.trim();
  if (underWay || !question) return;
  byId("message").value = "";
  fitMessage();
  ask(question);
});
byId("composer").addEventListener("invalid", () => showOptions(true), { capture: true });
byId("send").addEventListener("click", (event) => {
  if (!underWay) return;
  event.preventDefault();
  if (event.detail < 2) underWay.abort(); // the second half of a double click on Send is not a stop
});
byId("message").addEventListener("input", fitMessage);
byId("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
});
byId("options").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && underWay && event.target.matches("input")) event.preventDefault(); // it would click Stop
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) underWay?.abort();
});
byId("show-options").addEventListener("click", () => showOptions(byId("options").hidden));
byId("clear").addEventListener("click", () => {
  underWay?.abort();
  turns = [];
  byId("turns").replaceChildren();
  showControls();
  byId("message").focus();
});
for (const example of byId("examples").children) {
  example.addEventListener("click", () => byId("composer").reportValidity() && ask(example.textContent));
}

// Polling the router, and asking for its key.

const POLL_MS = 500;

let model = null;

function showHealth(state, label, notice) {
  byId("health").dataset.state = state;
  setText(byId("health"), label);
  showIfAny(byId("notice"), notice);
  byId("cluster").classList.toggle("stale", state === "down");
}

function showLock(locked) {
  if (locked !== byId("lock").hidden) return;
  byId("lock").hidden = !locked;
  byId("chat").hidden = byId("cluster").hidden = locked;
  byId("key").value = "";
  byId(locked ? "key" : "message").focus();
}

async function findModel() {
  try {
    return (await get("v1/models")).data[0].id;
  } catch (error) {
    if (error.status === 503) return null; // it is still loading
    throw error;
  }
}

async function poll() {
  try {
    const { workers, prompt_tokens: promptTokens } = await get("cluster");
    model ??= await findModel();
    showLock(false);
    showWorkers(workers);
    showSources(promptTokens ?? {});
    setText(byId("model"), model ?? "");
    document.title = model ? `${model} · disagg` : "disagg";
    if (!model) showHealth("starting", "Loading", "The model is loading. You can chat once a decode worker is ready.");
    else if (workers.some(({ role, state }) => role === "decode" && state === "ready")) showHealth("ready", "Ready");
    else showHealth("starting", "Waiting", "No decode worker is ready. Messages wait until one is.");
  } catch (error) {
    model = null; // what comes back may serve another
    if (error.status === 401) {
      showLock(true);
      showHealth("", "Locked");
      setText(byId("lock-error"), apiKey ? "The router refused that key." : "");
      byId("key").select();
    } else {
      const reason = error instanceof ApiError ? error.message : "the answer is not a router's";
      showHealth("down", "Offline", `${sentence(reason)}. This page keeps trying.`);
      setText(byId("count"), cards.size ? "as last seen" : "");
    }
  }
}

byId("lock").addEventListener("submit", (event) => {
  event.preventDefault();
  setText(byId("lock-error"), "");
  setApiKey(byId("key").value.trim());
  poll();
});

while (true) {
  if (!document.hidden && byId("lock").hidden) await poll();
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}

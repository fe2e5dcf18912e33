// Talking to the server. An answer counts as saved only after the server has said that it is on
// disk.

const POLL = 1500;
const PATIENCE = 30000; // A tunnel that has dropped may never answer.
const outbox = []; // The steps that the server has not confirmed, oldest first.
const link = {state: data.state, trouble: null, busy: false, timer: null};
const address = (path, query = '') => `${path}${location.search}${query}`;

async function ask(path, body = {}, signal = null) {
  const options = {
    method: 'POST',
    headers: {'Content-Type': 'application/json'},
    body: JSON.stringify(body),
    signal,
  };
  const response = await fetch(address(`api/${path}`), options).catch(() => null);
  const reply = await response?.json().catch(() => null);
  if (response?.ok && reply) return reply;
  if (response?.status === 403) {
    throw new Error('The review has been started again. Open the address that it printed.');
  }
  throw new Error(
    reply?.error ??
      'The server does not answer. Check the terminal, and the tunnel if you use one.',
  );
}

// One request at a time keeps the steps in order. Sending a step twice does no harm.
async function sync() {
  if (link.busy) return;
  link.busy = true;
  clearTimeout(link.timer);
  const changes = outbox[0];
  try {
    const state = await ask(
      'sync',
      {changes: changes ?? [], since: link.state.version},
      AbortSignal.timeout(PATIENCE),
    );
    if (changes) outbox.shift();
    if (link.trouble) cards.clear(); // Pictures that failed to load are tried again.
    Object.assign(link, {state, trouble: null});
    receive(state);
  } catch (error) {
    link.trouble = error.message;
  }
  link.busy = false;
  showAll();
  link.timer = setTimeout(poll, outbox.length && !link.trouble ? 0 : POLL);
}

const poll = () => (outbox.length || !document.hidden) && sync();

function showLink() {
  const unsaved = outbox.flat().length;
  const lost = unsaved ? `${counted(unsaved, 'answer')} not saved. ` : '';
  write($('status'), !unsaved ? 'Saved' : link.trouble ? 'Not saved' : 'Saving…');
  $('status').className = !unsaved ? 'saved' : link.trouble ? 'bad' : '';
  $('trouble').hidden = !link.trouble;
  write($('trouble'), link.trouble ? `${lost}${link.trouble} This page keeps trying.` : '');
}

onbeforeunload = event => {
  if (outbox.length) event.preventDefault();
};

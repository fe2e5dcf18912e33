// The answers of other tabs.
//
// An image in sight keeps the answer that it shows. If the user then gives another, the server
// refuses to overwrite the one that this tab has not shown.

const fromElsewhere = new Map(); // Answers on the server that this page does not show yet.

function takeOver({changed, refused}) {
  const shown = inSight().flatMap(place => copiesOf(view.items[place].image));
  const waiting = new Set(shown);
  for (const [image] of refused) waiting.delete(image);
  for (const [image] of outbox.flat()) waiting.add(image);
  for (const [image, answer] of [...changed, ...refused]) fromElsewhere.set(image, answer);
  for (const [image, answer] of fromElsewhere) {
    if (!waiting.has(image)) folder.answers[image] = answer;
    if (folder.answers[image] === answer) fromElsewhere.delete(image);
  }
  if (refused.length) notify(refusal(refused), true);
}

function refusal([[image, answer], ...others]) {
  const did = answer === null ? 'cleared its answer' : `answered “${spoken(answer)}”`;
  const more = others.length ? ` So it is with ${counted(others.length, 'other image')}.` : '';
  return `Another tab came first to ${data.paths[image]} and ${did}, which stands.${more}`;
}

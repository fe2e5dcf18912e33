// Searching for more images of one class.

const hunts = new Map(); // The images that may be of a class, by its name.

async function renewHunt(name) {
  hunts.set(name, (await ask('hunt', {name})).images);
}

const huntGroup = name => ({
  id: `hunt ${name}`,
  name: `More of ${name}`,
  sought: name,
  tally: '',
  advice: 'These have other labels now. Select those that belong to this class, and add them.',
  items: () => hunts.get(name).map(itemOf),
});

async function startHunt(name) {
  await renewHunt(name).catch(error => notify(error.message, true));
  $('quality').close();
  if (hunts.has(name)) openGroup(`hunt ${name}`);
}

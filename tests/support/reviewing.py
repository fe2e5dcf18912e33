"""What a user sees and does on the review's pages."""

from photos import read_rows


def group(page, name):
    return page.locator('nav button').filter(has=page.get_by_text(name, exact=True))


def open_group(page, name):
    if page.is_visible('#menu'):
        page.click('#menu')
    group(page, name).click()


def tally(page, name):
    return group(page, name).locator('small').text_content()


def paths(page, cards='.card'):
    return page.eval_on_selector_all(cards, 'cards => cards.map(card => card.title)')


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def save(page):
    """The rows that the one-file page saves."""
    with page.expect_download() as download:
        page.click('#save')
    download.value.save_as('labels.csv')
    return read_rows('labels.csv')


def hidden_parts(page, selector):
    """The texts of the elements that are cut off, by the window or by their own box."""
    script = """all => all.filter(each => {
        const {left, top, right, bottom} = each.getBoundingClientRect();
        return left < 0 || top < 0 || right > innerWidth || bottom > innerHeight
            || each.scrollWidth > each.clientWidth + 1 || each.scrollHeight > each.clientHeight + 1;
    }).map(each => each.textContent)"""
    return page.eval_on_selector_all(selector, script)

"""What the tests of pages in Chromium share."""

MARKUP = "<b></script>&amp;<img src=x><!--\n ’"


def glide_to(page, target, click=False):
    """As a hand moves the pointer, across all that lies between."""
    target.scroll_into_view_if_needed()
    box = target.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, steps=25)
    if click:
        page.mouse.down()
        page.mouse.up()

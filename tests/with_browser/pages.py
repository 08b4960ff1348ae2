"""Reading the plots of an open page."""


def drawn(page, selector):
    """A plot is drawn once it is near the screen."""
    card = page.locator(selector).first
    card.evaluate("card => card.scrollIntoView()")
    plot = card.locator(".plot").first
    page.wait_for_function("plot => plot.dataset.drawn == 'true'", arg=plot.element_handle())
    return plot


def traces(page, selector):
    return drawn(page, selector).evaluate("plot => plot.data")


def layout(page, selector):
    return drawn(page, selector).evaluate("plot => plot.layout")


def labels(page, selector):
    return page.locator(f"{selector} .labels button").all_text_contents()

from chromium import browser, page

__all__ = ["browser", "page"]

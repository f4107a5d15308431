"""The handlers of the HTML pages and their forms, one module for each section."""

"""The records in which pickles of release da073f1 hold a hook. `hook._sleeping_copy` reads them."""


class Recipe: ...


class Family: ...

-- Released formats never change: a later one is a further file of statements.

CREATE TABLE pools (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE
) STRICT;

CREATE TABLE events (
    at_us INTEGER PRIMARY KEY,          -- microseconds since 1970
    pool INTEGER REFERENCES pools,      -- NULL for the whole project
    kind TEXT NOT NULL,
    alert TEXT,
    from_count INTEGER,
    to_count INTEGER,
    reasons TEXT NOT NULL,              -- this and the next two are JSON lists of strings
    added TEXT NOT NULL,
    removed TEXT NOT NULL,
    outcome TEXT
) STRICT;
CREATE INDEX events_of_pool ON events (pool);

-- Each column is a sum or a maximum, so rows merge into longer steps without loss.
CREATE TABLE series (
    pool INTEGER NOT NULL REFERENCES pools,
    step INTEGER NOT NULL,              -- seconds
    at INTEGER NOT NULL,                -- seconds since 1970, a multiple of step
    watched_ms INTEGER NOT NULL,        -- how much of the step queuepace saw the workers
    worker_ms INTEGER NOT NULL,
    arrived INTEGER NOT NULL,
    finished INTEGER NOT NULL,          -- those that finished while an SLA was in force
    late INTEGER NOT NULL,
    critical_count INTEGER NOT NULL,    -- of the readings of critical time at the SLA's percentile
    critical_sum_ms INTEGER NOT NULL,
    critical_max_ms INTEGER,
    limit_ms INTEGER,                   -- this and the rest are maxima
    backlog INTEGER,
    running INTEGER,
    desired INTEGER,
    PRIMARY KEY (pool, step, at)
) STRICT, WITHOUT ROWID;

-- A row has ten minutes. Those without a message have no row.
CREATE TABLE arrivals (
    pool INTEGER NOT NULL REFERENCES pools,
    step INTEGER NOT NULL,
    at INTEGER NOT NULL,
    counts BLOB NOT NULL,               -- one unsigned LEB128 number for each step
    PRIMARY KEY (pool, step, at)
) STRICT, WITHOUT ROWID;

-- A cache, and no part of the format's promise: what cannot be read is learned again.
CREATE TABLE learned (
    pool INTEGER PRIMARY KEY REFERENCES pools,
    at INTEGER NOT NULL,
    json TEXT NOT NULL
) STRICT;

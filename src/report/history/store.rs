//! Writes the history, and downsamples and deletes it as it ages.

use std::{
    fs::{self, File},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use rusqlite::{Connection, OpenFlags, OptionalExtension, params};
use serde_json::json;

use super::{arrivals, format};
use crate::model::{Event, HistoryRecord, SERIES_STEP, SeriesPoint, variant_name};

/// One resolution of the series. Both fields are in seconds.
pub(super) struct RetentionTier {
    pub step: i64,
    pub retention: i64,
}

/// From the finest to the coarsest.
pub(super) const TIERS: [RetentionTier; 3] = [
    RetentionTier { step: SERIES_STEP, retention: 3600 },
    RetentionTier { step: 60, retention: 86_400 },
    RetentionTier { step: 900, retention: i64::MAX },
];
/// Merges several rows of `series` into one. It covers the columns from `watched_ms` on.
const MERGED_COLUMNS: &str = "sum(watched_ms), sum(worker_ms), sum(arrived), sum(finished), \
    sum(late), sum(critical_count), sum(critical_sum_ms), max(critical_max_ms), \
    max(limit_ms), max(backlog), max(running), max(desired)";
/// Beyond this number, the oldest events are deleted before their retention ends.
const MAX_EVENTS: u32 = 250_000;
/// How long a write waits for readers to finish. New readers wait meanwhile, so it is short.
const BUSY_TIMEOUT: Duration = Duration::from_secs(1);
/// A transaction keeps this many changed pages in memory. Writing them before the commit costs a
/// sync each time, and locks out the readers for longer.
const MAX_DIRTY_PAGES: u32 = 2048;

pub struct Store {
    database: Connection,
    /// Points before this time have already been merged into the coarser tiers.
    merged_until: i64,
    _lock: File,
}

impl Store {
    pub fn open(path: &Path) -> Result<Self> {
        let lock = (path.parent().map_or(Ok(()), fs::create_dir_all))
            .and_then(|()| File::create(path.with_extension("lock")))
            .map_err(|error| {
                anyhow!("its folder is unusable ({error}): choose another --state-dir")
            })?;
        lock.try_lock().ok().context("another queuepace of this project is writing it")?;
        let mut database = format::connect(path, OpenFlags::default())?;
        database.busy_timeout(BUSY_TIMEOUT)?;
        // SQLite maps the index of a write-ahead log into memory, so truncating that file would end
        // the process with SIGBUS. A rollback journal is only read and written.
        database.execute_batch("PRAGMA journal_mode = DELETE; PRAGMA synchronous = NORMAL;")?;
        database.pragma_update(None, "cache_spill", MAX_DIRTY_PAGES)?;
        format::migrate(&mut database)?;
        Ok(Self { database, merged_until: 0, _lock: lock })
    }

    pub fn write(&mut self, records: &[HistoryRecord]) -> Result<()> {
        let transaction = self.database.transaction()?;
        for record in records {
            match record {
                HistoryRecord::Event(event) => write_event(&transaction, event)?,
                HistoryRecord::SeriesPoint(pool, point) => {
                    self.merged_until = self.merged_until.min(point.at);
                    write_point(&transaction, pool_id(&transaction, pool)?, point)?;
                }
                HistoryRecord::Arrivals(pool, counts) => {
                    arrivals::add(&transaction, pool_id(&transaction, pool)?, counts)?
                }
                HistoryRecord::Learned { pool, at, json } => {
                    let row = params![pool_id(&transaction, pool)?, at, json];
                    transaction.execute("REPLACE INTO learned VALUES (?, ?, ?)", row)?;
                }
            }
        }
        Ok(transaction.commit()?)
    }

    /// Merges new points into the coarser tiers, and deletes what is older than `retention`.
    pub fn compact(&mut self, now: i64, retention: Duration) -> Result<()> {
        let retention = i64::try_from(retention.as_secs()).unwrap_or(i64::MAX).min(now);
        let transaction = self.database.transaction()?;
        for (fine, coarse) in TIERS.iter().zip(&TIERS[1..]) {
            let merge = format!(
                "REPLACE INTO series SELECT pool, ?2, at / ?2 * ?2, {MERGED_COLUMNS} FROM series \
                 WHERE pool IN (SELECT id FROM pools) AND step = ?1 AND at >= ?3 / ?2 * ?2 \
                 GROUP BY pool, at / ?2"
            );
            transaction.execute(&merge, [fine.step, coarse.step, self.merged_until])?;
        }
        // Rows are deleted in whole steps of the coarsest tier. Otherwise a later merge would
        // replace a coarse row with one that lacks the deleted part.
        let coarsest_step = TIERS[TIERS.len() - 1].step;
        for tier in TIERS {
            let cutoff = (now - tier.retention.min(retention)) / coarsest_step * coarsest_step;
            transaction.execute(
                "DELETE FROM series WHERE pool IN (SELECT id FROM pools) AND step = ? AND at < ?",
                [tier.step, cutoff],
            )?;
        }
        let oldest = now - retention;
        arrivals::compact(&transaction, now, oldest)?;
        transaction.execute("DELETE FROM learned WHERE at < ?", [oldest])?;
        transaction.execute("DELETE FROM events WHERE at_us < ? * 1000000", [oldest])?;
        transaction.execute(
            "DELETE FROM events WHERE at_us IN (SELECT at_us FROM events ORDER BY at_us \
             LIMIT max(0, (SELECT count(*) FROM events) - ?))",
            [MAX_EVENTS],
        )?;
        transaction.execute(
            "DELETE FROM pools WHERE NOT EXISTS (SELECT * FROM learned WHERE pool = id) \
             AND NOT EXISTS (SELECT * FROM series WHERE pool = id) \
             AND NOT EXISTS (SELECT * FROM arrivals WHERE pool = id) \
             AND NOT EXISTS (SELECT * FROM events WHERE pool = id)",
            [],
        )?;
        transaction.commit()?;
        self.merged_until = now;
        Ok(())
    }
}

/// Inserts the pool if it is new.
fn pool_id(database: &Connection, pool: &str) -> Result<i64> {
    let mut select = database.prepare_cached("SELECT id FROM pools WHERE name = ?")?;
    if let Some(existing) = select.query_row([pool], |row| row.get(0)).optional()? {
        return Ok(existing);
    }
    database.execute("INSERT INTO pools (name) VALUES (?)", [pool])?;
    Ok(database.last_insert_rowid())
}

fn write_event(database: &Connection, event: &Event) -> Result<()> {
    let mut insert =
        database.prepare_cached("REPLACE INTO events VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)")?;
    insert.execute(params![
        event.at.timestamp_micros(),
        event.pool.as_ref().map(|pool| pool_id(database, pool)).transpose()?,
        variant_name(event.kind),
        event.alert.map(variant_name),
        event.from,
        event.to,
        json!(event.reasons).to_string(),
        json!(event.added).to_string(),
        json!(event.removed).to_string(),
        event.outcome.map(variant_name),
    ])?;
    Ok(())
}

fn write_point(database: &Connection, pool: i64, point: &SeriesPoint) -> Result<()> {
    let mut insert = database.prepare_cached(
        "REPLACE INTO series VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
    )?;
    insert.execute(params![
        pool,
        SERIES_STEP,
        point.at,
        point.watched_ms,
        point.worker_ms,
        point.arrived,
        point.finished,
        point.late,
        point.critical_ms.is_some(),
        point.critical_ms.unwrap_or(0),
        point.critical_ms,
        point.limit_ms,
        point.backlog,
        point.running,
        point.desired,
    ])?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pool_is_forgotten_with_its_last_record() {
        let folder = tempfile::tempdir().unwrap();
        let mut store = Store::open(&folder.path().join("history.db")).unwrap();
        let learned =
            |pool: &str, at| HistoryRecord::Learned { pool: pool.into(), at, json: "{}".into() };
        store.write(&[learned("removed", 1000), learned("kept", 9000)]).unwrap();

        store.compact(10_000, Duration::from_hours(1)).unwrap();

        let names = "SELECT group_concat(name) FROM pools";
        let names: String = store.database.query_row(names, [], |row| row.get(0)).unwrap();
        assert_eq!(names, "kept");
    }
}

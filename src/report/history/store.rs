//! Writes the history, and thins it with age.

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

/// Each step of the series, with the seconds for which it is kept.
pub(super) const TIERS: [(i64, i64); 3] = [(SERIES_STEP, 3600), (60, 86_400), (900, i64::MAX)];
/// The columns of `series` from `watched_ms` on, for several rows as one.
const MERGED: &str = "sum(watched_ms), sum(worker_ms), sum(arrived), sum(finished), sum(late), \
    sum(critical_count), sum(critical_sum_ms), max(critical_max_ms), \
    max(limit_ms), max(backlog), max(running), max(desired)";
/// Beyond this many, the oldest events go before their time.
const MOST_EVENTS: u32 = 250_000;

pub struct Store {
    database: Connection,
    /// Earlier points are in the longer steps already.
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
        // A power cut may lose the last seconds this way, but cannot damage the file.
        database.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; \
             PRAGMA journal_size_limit = 4194304;",
        )?;
        format::migrate(&mut database)?;
        Ok(Self { database, merged_until: 0, _lock: lock })
    }

    pub fn write(&mut self, records: &[HistoryRecord]) -> Result<()> {
        let batch = self.database.transaction()?;
        for record in records {
            match record {
                HistoryRecord::Event(event) => write_event(&batch, event)?,
                HistoryRecord::SeriesPoint(pool, point) => {
                    self.merged_until = self.merged_until.min(point.at);
                    write_point(&batch, id(&batch, pool)?, point)?;
                }
                HistoryRecord::Arrivals(pool, counts) => {
                    arrivals::add(&batch, id(&batch, pool)?, counts)?
                }
                HistoryRecord::Learned { pool, at, json } => {
                    let row = params![id(&batch, pool)?, at, json];
                    batch.execute("REPLACE INTO learned VALUES (?, ?, ?)", row)?;
                }
            }
        }
        Ok(batch.commit()?)
    }

    /// Merges new points into the longer steps, and deletes what is too old.
    pub fn tidy(&mut self, now: i64, keep: Duration) -> Result<()> {
        let keep = i64::try_from(keep.as_secs()).unwrap_or(i64::MAX).min(now);
        let batch = self.database.transaction()?;
        for ((fine, _), (step, _)) in TIERS.into_iter().zip(TIERS.into_iter().skip(1)) {
            let merge = format!(
                "REPLACE INTO series SELECT pool, ?2, at / ?2 * ?2, {MERGED} FROM series \
                 WHERE pool IN (SELECT id FROM pools) AND step = ?1 AND at >= ?3 / ?2 * ?2 \
                 GROUP BY pool, at / ?2"
            );
            batch.execute(&merge, [fine, step, self.merged_until])?;
        }
        for (step, kept) in TIERS {
            // Whole steps of the longest kind go at once, or merging again would lose a part.
            let longest = TIERS[TIERS.len() - 1].0;
            batch.execute(
                "DELETE FROM series WHERE pool IN (SELECT id FROM pools) AND step = ? AND at < ?",
                [step, (now - kept.min(keep)) / longest * longest],
            )?;
        }
        let oldest = now - keep;
        arrivals::thin(&batch, now, oldest)?;
        batch.execute("DELETE FROM learned WHERE at < ?", [oldest])?;
        batch.execute("DELETE FROM events WHERE at_us < ? * 1000000", [oldest])?;
        batch.execute(
            "DELETE FROM events WHERE at_us IN (SELECT at_us FROM events ORDER BY at_us \
             LIMIT max(0, (SELECT count(*) FROM events) - ?))",
            [MOST_EVENTS],
        )?;
        batch.commit()?;
        self.merged_until = now;
        Ok(())
    }
}

fn id(database: &Connection, pool: &str) -> Result<i64> {
    let mut find = database.prepare_cached("SELECT id FROM pools WHERE name = ?")?;
    if let Some(id) = find.query_row([pool], |row| row.get(0)).optional()? {
        return Ok(id);
    }
    database.execute("INSERT INTO pools (name) VALUES (?)", [pool])?;
    Ok(database.last_insert_rowid())
}

fn write_event(database: &Connection, event: &Event) -> Result<()> {
    let mut insert =
        database.prepare_cached("REPLACE INTO events VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)")?;
    insert.execute(params![
        event.at.timestamp_micros(),
        event.pool.as_ref().map(|pool| id(database, pool)).transpose()?,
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

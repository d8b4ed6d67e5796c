//! Questions to the history. Times are in seconds since 1970, unless they are dates.

use std::{collections::BTreeMap, ops::Range, path::Path};

use anyhow::Result;
use chrono::{DateTime, Utc};
use itertools::Itertools;
use rusqlite::{Connection, OpenFlags, Row, params};
use serde::{Serialize, de::DeserializeOwned};

use super::{Arrivals, arrivals, format, store::TIERS};
use crate::model::{Event, EventKind, Seconds, variant_name};

pub struct Reader(Connection);

/// Which events are wanted. Of more than `limit`, the newest are.
pub struct Filter {
    pub pool: Option<String>,
    pub kind: Option<EventKind>,
    pub time: Range<DateTime<Utc>>,
    pub limit: u32,
}

#[derive(Debug, Serialize)]
pub struct Series {
    pub from: i64,
    pub to: i64,
    pub step: i64,
    /// A step in which queuepace did not run has none.
    pub points: Vec<Step>,
    pub totals: Totals,
}

#[derive(Debug, Serialize)]
pub struct Step {
    pub at: i64,
    /// At the SLA's percentile: the mean of the step's readings, and the highest.
    pub critical_time: Option<Seconds>,
    pub worst_critical_time: Option<Seconds>,
    pub limit: Option<Seconds>,
    /// This and the next two are the highest in the step.
    pub backlog: Option<i64>,
    pub running: Option<u32>,
    pub desired: Option<u32>,
    pub arrived: i64,
}

#[derive(Debug, Default, Serialize)]
pub struct Totals {
    /// How long the workers were watched.
    pub seconds: Seconds,
    pub worker_seconds: Seconds,
    pub peak_workers: u32,
    pub arrived: i64,
    pub finished: i64,
    pub late: i64,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        format::connect(path, OpenFlags::SQLITE_OPEN_READ_ONLY).map(Self)
    }

    /// Oldest first.
    pub fn events(&self, filter: &Filter) -> Result<Vec<Event>> {
        // Apart, so that each half is read in order from the index.
        let of = |pool| {
            format!(
                "SELECT * FROM (SELECT * FROM events WHERE {pool} AND at_us >= ?2 AND at_us < ?3 \
                 AND (?4 IS NULL OR kind = ?4) ORDER BY at_us DESC LIMIT ?5)"
            )
        };
        let chosen = match filter.pool {
            Some(_) => ["pool = (SELECT id FROM pools WHERE name = ?1)", "pool IS NULL"]
                .map(of)
                .join(" UNION ALL "),
            None => of("?1 IS NULL"),
        };
        let mut find = self.0.prepare(&format!(
            "SELECT chosen.*, name FROM ({chosen}) AS chosen LEFT JOIN pools ON id = pool \
             ORDER BY at_us DESC LIMIT ?5"
        ))?;
        let [since, until] = [filter.time.start, filter.time.end].map(|at| at.timestamp_micros());
        let values =
            params![filter.pool, since, until, filter.kind.map(variant_name), filter.limit];
        let mut events: Vec<_> = find.query_and_then(values, event)?.try_collect()?;
        events.reverse();
        Ok(events)
    }

    /// From `since` up to `now`, in about `points` steps at most.
    pub fn series(&self, pool: &str, since: i64, now: i64, points: u16) -> Result<Series> {
        let length = (now - since).max(1);
        let kept = TIERS.iter().find(|(_, kept)| length <= *kept);
        let (stored, _) = kept.expect("the last tier is kept for any length");
        let step = stored * (length as u64).div_ceil(*stored as u64 * u64::from(points)) as i64;
        let from = since / step * step;
        let mut find = self.0.prepare_cached(
            "SELECT at / ?3 * ?3, sum(critical_sum_ms) / 1e3 / sum(critical_count), \
                 max(critical_max_ms) / 1e3, max(limit_ms) / 1e3, max(backlog), max(running), \
                 max(desired), sum(arrived), sum(watched_ms) / 1e3, sum(worker_ms) / 1e3, \
                 sum(finished), sum(late) \
             FROM series WHERE pool = (SELECT id FROM pools WHERE name = ?1) AND step = ?2 \
                 AND at BETWEEN ?4 AND ?5 GROUP BY 1 ORDER BY 1",
        )?;
        let mut totals = Totals::default();
        let points = find.query_map(params![pool, stored, step, from, now], |row| {
            let step = Step {
                at: row.get(0)?,
                critical_time: row.get(1)?,
                worst_critical_time: row.get(2)?,
                limit: row.get(3)?,
                backlog: row.get(4)?,
                running: row.get(5)?,
                desired: row.get(6)?,
                arrived: row.get(7)?,
            };
            totals.peak_workers = totals.peak_workers.max(step.running.unwrap_or(0));
            totals.arrived += step.arrived;
            totals.seconds += row.get::<_, f64>(8)?;
            totals.worker_seconds += row.get::<_, f64>(9)?;
            totals.finished += row.get::<_, i64>(10)?;
            totals.late += row.get::<_, i64>(11)?;
            Ok(step)
        })?;
        let points = points.try_collect()?;
        Ok(Series { from, to: now, step, points, totals })
    }

    pub fn arrivals(&self, pool: &str, since: i64) -> Result<Vec<Arrivals>> {
        arrivals::since(&self.0, pool, since)
    }

    /// By pool, what was saved since then and can still be read.
    pub fn learned<T: DeserializeOwned>(&self, since: i64) -> Result<BTreeMap<String, T>> {
        let mut find = self
            .0
            .prepare("SELECT name, json FROM learned JOIN pools ON id = pool WHERE at >= ?")?;
        let rows = find.query_map([since], |row| <(String, String)>::try_from(row))?;
        let read =
            rows.filter_map_ok(|(pool, json)| Some((pool, serde_json::from_str(&json).ok()?)));
        Ok(read.try_collect()?)
    }
}

fn event(row: &Row) -> Result<Event> {
    let list = |column| anyhow::Ok(serde_json::from_str(row.get_ref(column)?.as_str()?)?);
    Ok(Event {
        at: DateTime::from_timestamp_micros(row.get(0)?).unwrap_or_default(),
        kind: variant(row, 2)?,
        alert: variant(row, 3)?,
        from: row.get(4)?,
        to: row.get(5)?,
        reasons: list(6)?,
        added: list(7)?,
        removed: list(8)?,
        outcome: variant(row, 9)?,
        pool: row.get(10)?,
    })
}

fn variant<T: DeserializeOwned>(row: &Row, column: usize) -> Result<T> {
    Ok(serde_json::from_value(row.get::<_, Option<String>>(column)?.into())?)
}

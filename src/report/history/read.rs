//! Queries of the history. Integer times are in seconds since the Unix epoch.

use std::{collections::BTreeMap, ops::Range, path::Path};

use anyhow::Result;
use chrono::{DateTime, Utc};
use itertools::Itertools;
use rusqlite::{Connection, OpenFlags, Row, params};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    arrivals::{self, Arrivals},
    format,
    store::TIERS,
};
use crate::model::{Event, EventKind, Seconds, variant_name};

pub struct HistoryReader(Connection);

/// Selects events. If more than `limit` match, the newest are returned.
pub struct EventFilter {
    pub pool: Option<String>,
    pub kind: Option<EventKind>,
    pub time: Range<DateTime<Utc>>,
    pub limit: u32,
}

#[derive(Debug, Serialize)]
pub struct PoolSeries {
    pub from: i64,
    pub to: i64,
    pub step: i64,
    /// One for each step, except for steps in which queuepace was not running.
    pub points: Vec<SeriesBucket>,
    pub totals: SeriesTotals,
}

#[derive(Debug, Serialize)]
pub struct SeriesBucket {
    pub at: i64,
    /// The mean and the maximum of the step's readings, at the SLA's percentile.
    pub critical_time: Option<Seconds>,
    pub worst_critical_time: Option<Seconds>,
    pub limit: Option<Seconds>,
    /// `backlog`, `running` and `desired` are the maximums within the step.
    pub backlog: Option<i64>,
    pub running: Option<u32>,
    pub desired: Option<u32>,
    pub arrived: i64,
}

#[derive(Debug, Default, Serialize)]
pub struct SeriesTotals {
    /// How long queuepace observed the workers.
    pub seconds: Seconds,
    pub worker_seconds: Seconds,
    pub peak_workers: u32,
    pub arrived: i64,
    pub finished: i64,
    pub late: i64,
}

impl HistoryReader {
    pub fn open(path: &Path) -> Result<Self> {
        format::connect(path, OpenFlags::SQLITE_OPEN_READ_ONLY).map(Self)
    }

    /// Returns the matching events, oldest first. A pool's events include those of the project.
    pub fn events(&self, filter: &EventFilter) -> Result<Vec<Event>> {
        // The pool's and the project's events are separate subqueries, so that each can be read
        // from the index in order.
        let subquery = |pool| {
            format!(
                "SELECT * FROM (SELECT * FROM events WHERE {pool} AND at_us >= ?2 AND at_us < ?3 \
                 AND (?4 IS NULL OR kind = ?4) ORDER BY at_us DESC LIMIT ?5)"
            )
        };
        let chosen = match filter.pool {
            Some(_) => ["pool = (SELECT id FROM pools WHERE name = ?1)", "pool IS NULL"]
                .map(subquery)
                .join(" UNION ALL "),
            None => subquery("?1 IS NULL"),
        };
        let mut select = self.0.prepare(&format!(
            "SELECT chosen.*, name FROM ({chosen}) AS chosen LEFT JOIN pools ON id = pool \
             ORDER BY at_us DESC LIMIT ?5"
        ))?;
        let [since, until] = [filter.time.start, filter.time.end].map(|at| at.timestamp_micros());
        let values =
            params![filter.pool, since, until, filter.kind.map(variant_name), filter.limit];
        let mut events: Vec<_> = select.query_and_then(values, event_from_row)?.try_collect()?;
        events.reverse();
        Ok(events)
    }

    /// The pool's series from `since` until `now`, in at most about `points` steps.
    pub fn series(&self, pool: &str, since: i64, now: i64, points: u16) -> Result<PoolSeries> {
        let length = (now - since).max(1);
        let finest_tier = TIERS.iter().find(|tier| length <= tier.retention);
        let stored_step = finest_tier.expect("the last tier is kept for any length").step;
        let rows_per_point = (length as u64).div_ceil(stored_step as u64 * u64::from(points));
        let step = stored_step * rows_per_point as i64;
        let from = since / step * step;
        let mut select = self.0.prepare_cached(
            "SELECT at / ?3 * ?3, sum(critical_sum_ms) / 1e3 / sum(critical_count), \
                 max(critical_max_ms) / 1e3, max(limit_ms) / 1e3, max(backlog), max(running), \
                 max(desired), sum(arrived), sum(watched_ms) / 1e3, sum(worker_ms) / 1e3, \
                 sum(finished), sum(late) \
             FROM series WHERE pool = (SELECT id FROM pools WHERE name = ?1) AND step = ?2 \
                 AND at BETWEEN ?4 AND ?5 GROUP BY 1 ORDER BY 1",
        )?;
        let mut totals = SeriesTotals::default();
        let points = select.query_map(params![pool, stored_step, step, from, now], |row| {
            let bucket = SeriesBucket {
                at: row.get(0)?,
                critical_time: row.get(1)?,
                worst_critical_time: row.get(2)?,
                limit: row.get(3)?,
                backlog: row.get(4)?,
                running: row.get(5)?,
                desired: row.get(6)?,
                arrived: row.get(7)?,
            };
            totals.peak_workers = totals.peak_workers.max(bucket.running.unwrap_or(0));
            totals.arrived += bucket.arrived;
            totals.seconds += row.get::<_, f64>(8)?;
            totals.worker_seconds += row.get::<_, f64>(9)?;
            totals.finished += row.get::<_, i64>(10)?;
            totals.late += row.get::<_, i64>(11)?;
            Ok(bucket)
        })?;
        let points = points.try_collect()?;
        Ok(PoolSeries { from, to: now, step, points, totals })
    }

    pub fn arrivals(&self, pool: &str, since: i64) -> Result<Vec<Arrivals>> {
        arrivals::since(&self.0, pool, since)
    }

    /// The learned state of each pool, if it was saved at or after `since` and can be parsed.
    pub fn learned<T: DeserializeOwned>(&self, since: i64) -> Result<BTreeMap<String, T>> {
        let mut select = self
            .0
            .prepare("SELECT name, json FROM learned JOIN pools ON id = pool WHERE at >= ?")?;
        let rows = select.query_map([since], |row| <(String, String)>::try_from(row))?;
        let read =
            rows.filter_map_ok(|(pool, json)| Some((pool, serde_json::from_str(&json).ok()?)));
        Ok(read.try_collect()?)
    }
}

fn event_from_row(row: &Row) -> Result<Event> {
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

/// Reads an enum, or an optional one, from a column that has the name of its variant.
fn variant<T: DeserializeOwned>(row: &Row, column: usize) -> Result<T> {
    Ok(serde_json::from_value(row.get::<_, Option<String>>(column)?.into())?)
}

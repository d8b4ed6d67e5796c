//! The part of the HTTP API that reads the history.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use axum::{
    Json, Router,
    extract::{Path, Query, State},
    http::StatusCode,
    routing::get,
};
use chrono::{DateTime, TimeDelta, Utc};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{
    model::{Event, EventKind, parse_duration},
    report::{
        Arrivals, History,
        history::{EventFilter, HistoryReader, PoolSeries},
    },
};

/// To get the previous page, a client sets `until` to the time of the first event of this page.
pub const MAX_EVENTS_PER_PAGE: u32 = 5000;
const DEFAULT_EVENT_LIMIT: u32 = 100;
const DEFAULT_SERIES_LENGTH: TimeDelta = TimeDelta::hours(1);
const SERIES_POINTS: u16 = 360;
/// The length and the resolution of each pool's small chart in the dashboard's overview.
const OVERVIEW_SECONDS: i64 = 600;
const OVERVIEW_POINTS: u16 = 50;

type JsonResult<T> = Result<Json<T>, (StatusCode, String)>;

#[derive(Serialize, Deserialize)]
pub struct EventsResponse {
    pub events: Vec<Event>,
}

#[derive(Serialize, Deserialize)]
pub struct ArrivalsResponse {
    pub arrivals: Vec<Arrivals>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EventQuery {
    pub pool: Option<String>,
    pub kind: Option<EventKind>,
    pub since: Option<String>,
    pub until: Option<String>,
    pub limit: Option<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SeriesQuery {
    /// Takes precedence over the name in the path: see `pool_path`.
    pool: Option<String>,
    since: Option<String>,
}

pub(super) fn routes<S>(history: Arc<History>) -> Router<S> {
    Router::new()
        .route("/api/v1/history", get(events))
        .route("/api/v1/overview", get(overview))
        .route("/api/v1/pools/{name}/series", get(series))
        .route("/api/v1/pools/{name}/arrivals", get(arrivals))
        .with_state(history)
}

/// Parses a timestamp, a date, or a duration that counts back from `now`.
fn parse_time(text: &str, now: DateTime<Utc>) -> Result<DateTime<Utc>, String> {
    let ago = || now.checked_sub_signed(TimeDelta::from_std(parse_duration(text).ok()?).ok()?);
    let day = || Some(text.parse::<chrono::NaiveDate>().ok()?.and_hms_opt(0, 0, 0)?.and_utc());
    text.parse().ok().or_else(day).or_else(ago).ok_or_else(|| {
        format!("`{text}` is not a time: write how long ago, such as 2h, or 2027-01-04T09:30:00Z")
    })
}

fn parse_optional_time(
    text: Option<String>,
    now: DateTime<Utc>,
) -> Result<Option<DateTime<Utc>>, (StatusCode, String)> {
    let time = text.map(|text| parse_time(&text, now)).transpose();
    time.map_err(|remedy| (StatusCode::BAD_REQUEST, remedy + "\n"))
}

impl SeriesQuery {
    /// The time from `since` until now, in seconds since the Unix epoch.
    fn range(&self) -> Result<Range<i64>, (StatusCode, String)> {
        let now = Utc::now();
        let since =
            parse_optional_time(self.since.clone(), now)?.unwrap_or(now - DEFAULT_SERIES_LENGTH);
        Ok(since.timestamp().max(0)..now.timestamp())
    }
}

async fn read<T: Send + 'static>(
    history: &History,
    query: impl FnOnce(&HistoryReader) -> anyhow::Result<T> + Send + 'static,
) -> JsonResult<T> {
    history.read(query).await.map(Json).map_err(|error| {
        let cause = history.problem().unwrap_or(format!("the history cannot be read: {error}"));
        (StatusCode::SERVICE_UNAVAILABLE, cause + "\n")
    })
}

async fn events(
    State(history): State<Arc<History>>,
    Query(query): Query<EventQuery>,
) -> JsonResult<EventsResponse> {
    let EventQuery { pool, kind, since, until, limit } = query;
    let now = Utc::now();
    let since = parse_optional_time(since, now)?.unwrap_or(DateTime::UNIX_EPOCH);
    let until = parse_optional_time(until, now)?.unwrap_or(DateTime::<Utc>::MAX_UTC);
    let time = since..until;
    let filter = EventFilter {
        pool,
        kind,
        time,
        limit: limit.unwrap_or(DEFAULT_EVENT_LIMIT).min(MAX_EVENTS_PER_PAGE),
    };
    read(&history, move |reader| Ok(EventsResponse { events: reader.events(&filter)? })).await
}

async fn series(
    State(history): State<Arc<History>>,
    Path(in_path): Path<String>,
    Query(query): Query<SeriesQuery>,
) -> JsonResult<PoolSeries> {
    let time = query.range()?;
    let pool = query.pool.unwrap_or(in_path);
    read(&history, move |reader| reader.series(&pool, time.start, time.end, SERIES_POINTS)).await
}

async fn overview(
    State(history): State<Arc<History>>,
    Query(parameters): Query<Vec<(String, String)>>,
) -> JsonResult<BTreeMap<String, PoolSeries>> {
    let pools = parameters.into_iter().filter(|(key, _)| key == "pool").map(|(_, pool)| pool);
    let now = Utc::now().timestamp();
    read(&history, move |reader| {
        let mut by_pool = BTreeMap::new();
        for pool in pools.unique() {
            let series = reader.series(&pool, now - OVERVIEW_SECONDS, now, OVERVIEW_POINTS)?;
            by_pool.insert(pool, series);
        }
        Ok(by_pool)
    })
    .await
}

async fn arrivals(
    State(history): State<Arc<History>>,
    Path(in_path): Path<String>,
    Query(query): Query<SeriesQuery>,
) -> JsonResult<ArrivalsResponse> {
    let since = query.range()?.start;
    let pool = query.pool.unwrap_or(in_path);
    read(&history, move |reader| Ok(ArrivalsResponse { arrivals: reader.arrivals(&pool, since)? }))
        .await
}

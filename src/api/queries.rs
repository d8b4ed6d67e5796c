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
        history::{Filter, Reader, Series},
    },
};

/// The most events in one answer. The next page is the one `until` the first of them.
pub const PAGE: u32 = 5000;
const USUAL_EVENTS: u32 = 100;
const POINTS: u16 = 360;
/// The seconds and the points of each pool's small chart.
const GLANCE: (i64, u16) = (600, 50);

type Answer<T> = Result<Json<T>, (StatusCode, String)>;

#[derive(Serialize, Deserialize)]
pub struct Events {
    pub events: Vec<Event>,
}

#[derive(Serialize, Deserialize)]
pub struct Recorded {
    pub arrivals: Vec<Arrivals>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Search {
    pub pool: Option<String>,
    pub kind: Option<EventKind>,
    pub since: Option<String>,
    pub until: Option<String>,
    pub limit: Option<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Since {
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

/// Reads a date and time, or a length of time before `now`.
pub fn moment(text: &str, now: DateTime<Utc>) -> Result<DateTime<Utc>, String> {
    let ago = || now.checked_sub_signed(TimeDelta::from_std(parse_duration(text).ok()?).ok()?);
    let day = || Some(text.parse::<chrono::NaiveDate>().ok()?.and_hms_opt(0, 0, 0)?.and_utc());
    text.parse().ok().or_else(day).or_else(ago).ok_or_else(|| {
        format!("`{text}` is not a time: write how long ago, such as 2h, or 2027-01-04T09:30:00Z")
    })
}

fn given(
    text: Option<String>,
    now: DateTime<Utc>,
) -> Result<Option<DateTime<Utc>>, (StatusCode, String)> {
    let time = text.map(|text| moment(&text, now)).transpose();
    time.map_err(|remedy| (StatusCode::BAD_REQUEST, remedy + "\n"))
}

impl Since {
    /// Up to now, in seconds since 1970. An hour, unless it is given.
    fn range(self) -> Result<Range<i64>, (StatusCode, String)> {
        let now = Utc::now();
        let since = given(self.since, now)?.unwrap_or(now - TimeDelta::hours(1));
        Ok(since.timestamp().max(0)..now.timestamp())
    }
}

async fn read<T: Send + 'static>(
    history: &History,
    query: impl FnOnce(&Reader) -> anyhow::Result<T> + Send + 'static,
) -> Answer<T> {
    history.read(query).await.map(Json).map_err(|error| {
        let cause = history.problem().unwrap_or(format!("the history cannot be read: {error}"));
        (StatusCode::SERVICE_UNAVAILABLE, cause + "\n")
    })
}

async fn events(
    State(history): State<Arc<History>>,
    Query(search): Query<Search>,
) -> Answer<Events> {
    let (Search { pool, kind, since, until, limit }, now) = (search, Utc::now());
    let time = given(since, now)?.unwrap_or_default()
        ..given(until, now)?.unwrap_or(DateTime::<Utc>::MAX_UTC);
    let filter = Filter { pool, kind, time, limit: limit.unwrap_or(USUAL_EVENTS).min(PAGE) };
    read(&history, move |reader| Ok(Events { events: reader.events(&filter)? })).await
}

async fn series(
    State(history): State<Arc<History>>,
    Path(pool): Path<String>,
    Query(since): Query<Since>,
) -> Answer<Series> {
    let time = since.range()?;
    read(&history, move |reader| reader.series(&pool, time.start, time.end, POINTS)).await
}

async fn overview(
    State(history): State<Arc<History>>,
    Query(asked): Query<Vec<(String, String)>>,
) -> Answer<BTreeMap<String, Series>> {
    let pools = asked.into_iter().filter(|(key, _)| key == "pool").map(|(_, pool)| pool);
    let (now, (length, points)) = (Utc::now().timestamp(), GLANCE);
    read(&history, move |reader| {
        let of =
            |pool: String| Ok((pool.clone(), reader.series(&pool, now - length, now, points)?));
        pools.unique().map(of).try_collect()
    })
    .await
}

async fn arrivals(
    State(history): State<Arc<History>>,
    Path(pool): Path<String>,
    Query(since): Query<Since>,
) -> Answer<Recorded> {
    let since = since.range()?.start;
    read(&history, move |reader| Ok(Recorded { arrivals: reader.arrivals(&pool, since)? })).await
}

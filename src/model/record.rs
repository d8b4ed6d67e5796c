//! What the control loop hands to the history.

use super::Event;

/// The seconds that one point of a series covers.
pub const SERIES_STEP: i64 = 2;

/// Times are in seconds since 1970.
#[derive(Debug)]
pub enum HistoryRecord {
    /// Replaces a stored event with the same timestamp.
    Event(Box<Event>),
    /// A pool's name and one step of its series.
    SeriesPoint(String, SeriesPoint),
    /// A pool's name, and the start and the message count of each step with arrivals, in order.
    Arrivals(String, Vec<(i64, u64)>),
    /// A pool's checkpoint, as JSON.
    Learned { pool: String, at: i64, json: String },
}

/// One step of a pool's series. `report/history/format-1.sql` describes each column.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SeriesPoint {
    pub at: i64,
    pub watched_ms: i64,
    pub worker_ms: i64,
    pub arrived: i64,
    pub finished: i64,
    pub late: i64,
    pub critical_ms: Option<i64>,
    pub limit_ms: Option<i64>,
    pub backlog: Option<i64>,
    pub running: Option<u32>,
    pub desired: Option<u32>,
}

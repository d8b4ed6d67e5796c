//! How a request names its pool.
//!
//! The name is usually a segment of the path. But URL parsers resolve the segments `.` and `..`,
//! and drop tabs and line breaks, which would send the request to another pool or to all of them.
//! Such a name goes in the query parameter `pool`, which takes precedence over the path.

use serde::Deserialize;

/// Stands in the path for a name that is in the query.
pub const POOL_PLACEHOLDER: &str = "-";

pub fn fits_in_path(pool: &str) -> bool {
    !matches!(pool, "" | "." | "..") && !pool.contains(char::is_control)
}

#[derive(Deserialize)]
pub(super) struct PoolQuery {
    pub pool: Option<String>,
}

//! The plain types that the other modules share.

mod decision;
mod metrics;
mod reading;
mod service;
mod show;
mod sla;
mod time;
mod warning;
mod workers;

pub use decision::*;
pub use metrics::*;
pub use reading::*;
pub use service::*;
pub use show::*;
pub use sla::*;
pub use time::*;
pub use warning::*;
pub use workers::*;

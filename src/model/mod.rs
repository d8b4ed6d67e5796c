//! The plain types that the other modules share.

mod decision;
mod metric;
mod metrics;
mod quantity;
mod reading;
mod role;
mod rule_reason;
mod sample;
mod service;
mod show;
mod sla;
mod step;
mod time;
mod trouble;
mod warning;
mod workers;

pub use decision::*;
pub use metric::*;
pub use metrics::*;
pub use quantity::*;
pub use reading::*;
pub use role::*;
pub use rule_reason::*;
pub use sample::*;
pub use service::*;
pub use show::*;
pub use sla::*;
pub use step::*;
pub use time::*;
pub use trouble::*;
pub use warning::*;
pub use workers::*;

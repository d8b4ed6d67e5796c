//! Detects bottlenecks that more workers will not fix, and limits the SLA controllers while one
//! lasts.

mod diagnosis;
mod saturation;
mod scale_out;

pub use scale_out::ScaleOutGuard;

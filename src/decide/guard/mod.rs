//! Recognises when more workers will not help, and holds the SLA controller back for as long.

mod saturation;
mod scale_out;

pub use scale_out::ScaleOutGuard;

//! Live tests that take too long for every change: `scripts/test --all` runs them.

#[path = "../support/mod.rs"]
mod support;

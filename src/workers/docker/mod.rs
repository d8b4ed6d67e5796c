//! Workers as containers on one Docker engine.

/// A connection to the engine, shared by all pools.
#[derive(Clone)]
pub struct Docker;

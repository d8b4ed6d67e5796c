//! queuepace as its users run it: the binary, a real RabbitMQ and real containers.
//!
//! Each test shows a fact about RabbitMQ, Docker, Compose, a framework, a browser or the binary.
//! Tests of timers and of the controller belong on simulated time. Cargo starts tests in
//! alphabetical order, so a test that takes a minute should be in one of the first modules.

#[path = "../support/mod.rs"]
mod support;

mod alerts;
mod alone;
mod bad_input;
mod brokers;
mod compose;
mod compose_files;
mod control;
mod critical_time;
mod dashboard;
mod docker;
mod examples;
mod first_look;
mod frameworks;
mod history;
mod measuring;
mod operating;
mod patterns;
mod rules;
mod scaling;
mod secrets;
mod standby;
mod troubles;

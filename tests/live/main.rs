//! queuepace as its users run it: the binary, a real RabbitMQ and real containers.

#[path = "../support/mod.rs"]
mod support;

mod alerts;
mod alone;
mod bad_input;
mod brokers;
mod compose;
mod control;
mod dashboard;
mod docker;
mod examples;
mod first_look;
mod frameworks;
mod history;
mod measuring;
mod operating;
mod patterns;
mod quick_start;
mod rules;
mod scaling;
mod secrets;
mod standby;
mod troubles;

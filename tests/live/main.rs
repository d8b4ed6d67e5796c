//! queuepace as its users run it: the binary, a real RabbitMQ and real containers.

#[path = "../support/mod.rs"]
mod support;

mod bad_input;
mod brokers;
mod compose;
mod docker;
mod examples;
mod measuring;
mod operating;
mod quick_start;
mod rules;
mod scaling;
mod troubles;

//! queuepace as its users run it: the binary, a real RabbitMQ and real containers.

#[path = "../support/mod.rs"]
mod support;

mod examples;

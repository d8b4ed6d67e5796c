//! The version label of the containers that are created from an image.

mod encode;
mod escaped_chars;

pub(super) use encode::container_version;

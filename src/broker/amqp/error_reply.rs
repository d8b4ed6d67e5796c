//! The error replies of AMQP 0-9-1, with which the broker rejects a request.

use lapin::ErrorKind;

pub const ACCESS_REFUSED: u16 = 403;
pub const NOT_FOUND: u16 = 404;
/// The queue is exclusive to another connection.
pub const RESOURCE_LOCKED: u16 = 405;
pub const NOT_ALLOWED: u16 = 530;

pub struct ErrorReply {
    pub code: u16,
    pub text: String,
}

impl ErrorReply {
    /// Returns `None` if the error did not come from the broker, such as an I/O error.
    pub fn from_error(error: &lapin::Error) -> Option<Self> {
        let ErrorKind::ProtocolError(reply) = error.kind() else { return None };
        Some(Self { code: reply.get_id(), text: reply.get_message().to_string() })
    }
}

/// The code with which the broker rejected the request, if it did.
pub fn reply_code(error: &lapin::Error) -> Option<u16> {
    ErrorReply::from_error(error).map(|reply| reply.code)
}

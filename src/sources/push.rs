use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::parse_duration;

/// A value that was sent to the API.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Push {
    pub name: String,
    pub value: f64,
    pub expires: Option<Duration>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum PushError {
    #[error(
        "no rule uses a pushed metric `{0}`: define it under [metrics] with `push = {{}}`, \
         and name it in a rule"
    )]
    Unknown(String),
    #[error("{0}")]
    Malformed(String),
}

#[derive(Deserialize)]
#[serde(untagged, deny_unknown_fields)]
enum Body {
    Number(f64),
    Object { value: f64, expires: Option<String> },
}

impl Push {
    pub fn parse(name: String, body: &str) -> Result<Self, PushError> {
        const FORM: &str = r#"send a number, or JSON such as {"value": 12, "expires": "2m"}"#;
        let (value, expires) = match serde_json::from_str(body) {
            Ok(Body::Number(value)) => (value, None),
            Ok(Body::Object { value, expires }) => (value, expires),
            Err(_) => return Err(PushError::Malformed(FORM.into())),
        };
        let expires = expires.as_deref().map(parse_duration).transpose();
        Ok(Self { name, value, expires: expires.map_err(PushError::Malformed)? })
    }
}

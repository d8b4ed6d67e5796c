//! The dashboard's files. They hold no data, so anyone may load them.

use axum::{Router, routing::get};

macro_rules! files {
    ($kind:literal: $($name:literal),+) => {
        [$((concat!("/", $name), $kind, include_str!($name))),+]
    };
}

pub(super) fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let scripts = files!("text/javascript; charset=utf-8":
        "api.js", "chart.js", "control.js", "dom.js", "events.js", "health.js", "main.js", "overview.js",
        "pool.js", "show.js");
    [("/", "text/html; charset=utf-8", include_str!("index.html"))]
        .into_iter()
        .chain(files!("text/css; charset=utf-8": "style.css"))
        .chain(files!("image/svg+xml": "icon.svg"))
        .chain(scripts)
        .fold(Router::new(), |routes, (path, kind, text)| {
            routes.route(path, get(async move || ([("content-type", kind)], text)))
        })
}

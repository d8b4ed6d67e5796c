//! The dashboard's files. They hold no data, so anyone may load them.

use axum::{Router, routing::get};

/// Lists the URL path, the content type and the text of each file.
macro_rules! files {
    ($content_type:literal: $($name:literal),+) => {
        [$((concat!("/", $name), $content_type, include_str!($name))),+]
    };
}

pub(super) fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let scripts = files!("text/javascript; charset=utf-8":
        "api.js", "chart.js", "control.js", "dom.js", "events.js", "health.js", "main.js", "overview.js",
        "pool.js", "show.js");
    let files = [("/", "text/html; charset=utf-8", include_str!("index.html"))]
        .into_iter()
        .chain(files!("text/css; charset=utf-8": "style.css"))
        .chain(files!("image/svg+xml": "icon.svg"))
        .chain(scripts);
    let mut routes = Router::new();
    for (path, content_type, text) in files {
        routes = routes.route(path, get(async move || ([("content-type", content_type)], text)));
    }
    routes
}

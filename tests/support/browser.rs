//! Headless Chromium, driven over WebDriver.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use base64::prelude::*;
use serde_json::{Value, json};

use super::{block_on, eventually, http, wait_for};

pub struct Browser {
    driver: Child,
    session: String,
}

impl Browser {
    pub fn start() -> Self {
        let mut command = Command::new(super::tool("chromedriver"));
        let driver = command.arg("--port=0").stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
        let mut driver = driver.expect("install chromium and chromium-driver");
        let mut lines = BufReader::new(driver.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
        let started = lines.find(|line| line.contains("started successfully")).unwrap();
        let port = started.trim_end_matches('.').rsplit(' ').next().unwrap();
        let mut browser = Self { driver, session: format!("http://127.0.0.1:{port}/session") };
        // The browser resolves no host name, so it reaches only loopback.
        let hosts = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*";
        let args = ["--headless", "--no-sandbox", "--no-proxy-server", "--hide-scrollbars", hosts];
        let wanted = json!({ "goog:chromeOptions": { "args": args }, "goog:loggingPrefs": { "browser": "SEVERE" } });
        let session = browser.post("", json!({ "capabilities": { "alwaysMatch": wanted } }));
        browser.session += &format!("/{}", session["sessionId"].as_str().unwrap());
        browser.emulate_screen(1280, "light");
        browser
    }

    /// Chromium drops its requests whenever a container's network comes or goes, even those for a
    /// page's scripts. The page is then loaded again.
    #[track_caller]
    pub fn open(&self, url: &str) {
        self.post("/url", json!({ "url": url }));
        eventually("the page loads whole", || {
            let (requests, errors) = self.log();
            assert_eq!(errors, [""; 0]);
            let dropped =
                requests.iter().any(|line| line.to_string().contains("ERR_NETWORK_CHANGED"));
            if dropped {
                self.post("/refresh", json!({}));
            }
            !dropped
        });
    }

    pub fn emulate_screen(&self, width: u32, scheme: &str) {
        let size =
            json!({ "width": width, "height": 1000, "deviceScaleFactor": 1, "mobile": false });
        self.devtools("Emulation.setDeviceMetricsOverride", size);
        let features = json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] });
        self.devtools("Emulation.setEmulatedMedia", features);
    }

    /// The value of a JavaScript expression, which may be a promise.
    #[track_caller]
    pub fn eval(&self, expression: &str) -> Value {
        self.post("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
    }

    /// The text of each element that matches.
    pub fn texts(&self, selector: &str) -> Vec<String> {
        let texts =
            format!("[...document.querySelectorAll({selector:?})].map(it => it.textContent)");
        serde_json::from_value(self.eval(&texts)).unwrap()
    }

    #[track_caller]
    pub fn until_shown(&self, selector: &str, words: &str) {
        let is_shown = || self.texts(selector).iter().any(|text| text.contains(words));
        eventually(&format!("{selector} shows {words:?}"), is_shown);
    }

    #[track_caller]
    pub fn click(&self, selector: &str) {
        self.post(&format!("{}/click", self.element(selector)), json!({}));
    }

    #[track_caller]
    pub fn fill(&self, selector: &str, text: &str) {
        let element = self.element(selector);
        self.post(&format!("{element}/clear"), json!({}));
        self.post(&format!("{element}/value"), json!({ "text": text }));
    }

    /// What scripts and the security policy have complained of. Failed requests are left out.
    pub fn errors(&self) -> Vec<Value> {
        self.log().1
    }

    /// The failed requests, and the other errors, since the last call.
    fn log(&self) -> (Vec<Value>, Vec<Value>) {
        let log = self.post("/se/log", json!({ "type": "browser" }));
        log.as_array().unwrap().iter().cloned().partition(|line| line["source"] == "network")
    }

    /// Saves `target/tmp/NAME.png`, for a person to look at.
    pub fn screenshot(&self, name: &str) {
        let shot = self.devtools("Page.captureScreenshot", json!({}));
        let png = BASE64_STANDARD.decode(shot["data"].as_str().unwrap()).unwrap();
        std::fs::write(Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}.png")), png)
            .unwrap();
    }

    #[track_caller]
    fn element(&self, selector: &str) -> String {
        wait_for(selector, || {
            let found =
                self.post("/elements", json!({ "using": "css selector", "value": selector }));
            Some(format!("/element/{}", found[0].as_object()?.values().next()?.as_str()?))
        })
    }

    fn devtools(&self, command: &str, params: Value) -> Value {
        self.post("/goog/cdp/execute", json!({ "cmd": command, "params": params }))
    }

    #[track_caller]
    fn post(&self, path: &str, body: Value) -> Value {
        let mut answer: Value = block_on(async {
            let request = http().post(format!("{}{path}", self.session)).json(&body);
            request.timeout(super::TIMEOUT).send().await.unwrap().json().await.unwrap()
        });
        assert!(
            answer["value"]["error"].is_null(),
            "{path} {body}: {}",
            answer["value"]["message"]
        );
        answer["value"].take()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        block_on(async { http().delete(&self.session).send().await.ok() });
        self.driver.kill().ok();
        self.driver.wait().ok();
    }
}

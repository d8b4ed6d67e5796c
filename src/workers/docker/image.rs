//! Images, and pulling them with the user's credentials.

use std::{
    collections::HashMap,
    pin::pin,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use bollard::{
    auth::DockerCredentials,
    errors::Error,
    models::{ContainerInspectResponse, ImageInspect},
    query_parameters::{CreateImageOptions, InspectImageOptions},
};
use docker_credential::DockerCredential;
use futures_util::StreamExt;
use tokio::{task::spawn_blocking, time::timeout};
use tracing::info;

use super::api::{Api, call, explain, find};
use crate::workers::single_flight::SingleFlightCache;

/// A pull may take any time, as long as it reports progress this often.
const STALLED: Duration = Duration::from_mins(5);
/// A credential helper may be waiting for a person to unlock it.
const HELPER_DEADLINE: Duration = Duration::from_secs(20);
const DOCKER_HUB: &str = "https://index.docker.io/v1/";
/// Events outdate an image's id at once. This is for what they miss.
const MAX_AGE: Duration = Duration::from_mins(1);

/// The images that pools use, by name.
#[derive(Default)]
pub struct Images(Mutex<HashMap<String, Weak<Image>>>);

/// One for all pools that use it.
pub struct Image {
    name: String,
    id: SingleFlightCache<Option<String>>,
    pull: SingleFlightCache<()>,
}

impl Images {
    pub fn named(&self, name: &str) -> Arc<Image> {
        let mut images = self.0.lock().unwrap();
        images.get(name).and_then(Weak::upgrade).unwrap_or_else(|| {
            let (id, pull) = Default::default();
            let image = Arc::new(Image { name: name.into(), id, pull });
            images.retain(|_, image| image.strong_count() > 0);
            images.insert(name.into(), Arc::downgrade(&image));
            image
        })
    }
}

impl Image {
    /// `None` if the engine does not have it.
    pub async fn id(&self, api: &Api) -> Result<Option<String>> {
        let inspect = async || Ok(api.image(&self.name).await?.and_then(|image| image.id));
        self.id.get(api.images_changed.at(), MAX_AGE, inspect).await
    }

    /// Pulls it, or waits for the pull that another pool has begun.
    pub async fn pull(&self, api: &Api, announce: bool) -> Result<()> {
        let pull = async || {
            if api.image(&self.name).await?.is_none() {
                if announce {
                    info!("pulling {}", self.name);
                }
                api.pull(&self.name).await?;
            }
            api.images_changed.record();
            Ok(())
        };
        self.pull.get(None, Duration::ZERO, pull).await
    }
}

impl Api {
    /// `None` if the engine does not have the image.
    pub async fn image(&self, image: &str) -> Result<Option<ImageInspect>> {
        find(self.client().inspect_image(image, None::<InspectImageOptions>)).await
    }

    /// The containerd image store forgets an image's id when a build moves its tag, even if only
    /// the build's attestation is new. The same image is then found under the tag.
    pub async fn find_image_of(&self, container: &mut ContainerInspectResponse) -> Result<()> {
        let manifest =
            container.image_manifest_descriptor.as_ref().and_then(|it| it.digest.as_ref());
        let tag = container.config.as_ref().and_then(|config| config.image.as_ref());
        let (Some(id), Some(manifest), Some(tag)) = (&container.image, manifest, tag) else {
            return Ok(());
        };
        if self.image(id).await?.is_none() {
            let options = InspectImageOptions { manifests: true, platform: None };
            let tagged = find(self.client().inspect_image(tag, Some(options))).await?;
            let same = tagged.filter(|it| it.manifests.iter().flatten().any(|m| m.id == *manifest));
            container.image = same
                .context(
                    "the image that the service was deployed with is no longer on this host, \
                 so its container cannot be copied: run `docker compose up -d`",
                )?
                .id;
        }
        Ok(())
    }

    async fn pull(&self, image: &str) -> Result<()> {
        let options = CreateImageOptions { from_image: Some(tagged(image)), ..Default::default() };
        let credentials = credentials(image).await;
        let mut progress = pin!(self.client().create_image(Some(options), None, credentials));
        let stalled = || Some(Err(Error::RequestTimeoutError));
        while let Some(step) = timeout(STALLED, progress.next()).await.unwrap_or_else(|_| stalled())
        {
            step.map_err(|error| cannot_pull(image, explain(error)))?;
        }
        Ok(())
    }

    /// Asks the registry whether a pull would work.
    pub async fn can_pull(&self, image: &str) -> Result<()> {
        let (reference, credentials) = (tagged(image), credentials(image).await);
        let answer = call(self.client().inspect_registry_image(&reference, credentials)).await;
        answer.map(drop).map_err(|error| cannot_pull(image, error))
    }
}

fn cannot_pull(image: &str, error: anyhow::Error) -> anyhow::Error {
    anyhow!(
        "the image `{image}` is not on this host and cannot be pulled: \
         check its name, build it, or run `docker login`. {error}"
    )
}

/// Without a tag the engine would pull every one.
fn tagged(image: &str) -> String {
    let name = image.rsplit('/').next().unwrap_or(image);
    if name.contains([':', '@']) { image.into() } else { format!("{image}:latest") }
}

/// The key that `docker login` files this image's credentials under.
fn registry(image: &str) -> &str {
    match image.split_once('/') {
        Some(("docker.io" | "index.docker.io", _)) => DOCKER_HUB,
        Some((host, _)) if host.contains(['.', ':']) || host == "localhost" => host,
        _ => DOCKER_HUB,
    }
}

/// A public image needs none, so their absence is no error.
async fn credentials(image: &str) -> Option<DockerCredentials> {
    let server = registry(image).to_owned();
    let mut login = DockerCredentials { serveraddress: Some(server.clone()), ..Default::default() };
    let lookup = spawn_blocking(move || docker_credential::get_credential(&server));
    match timeout(HELPER_DEADLINE, lookup).await.ok()?.ok()?.ok()? {
        DockerCredential::IdentityToken(token) => login.identitytoken = Some(token),
        DockerCredential::UsernamePassword(user, password) => {
            (login.username, login.password) = (Some(user), Some(password));
        }
    }
    Some(login)
}

#[cfg(test)]
mod tests {
    use axum::{Json, Router, extract::Path, http::StatusCode, routing::get};
    use serde_json::json;

    use super::*;

    /// A mock, as only an engine with the containerd image store shows this.
    #[tokio::test]
    async fn a_forgotten_image_is_found_under_its_tag_only_if_it_is_the_same() {
        let size = json!({ "Total": 1, "Content": 1 });
        let manifest = json!({ "ID": "m1", "Descriptor": {}, "Available": true, "Size": size, "Kind": "image" });
        let inspect = async move |Path((_, name)): Path<(String, String)>| match name.as_str() {
            "kept" | "worker" => Ok(Json(json!({ "Id": "rebuilt", "Manifests": [manifest] }))),
            _ => Err(StatusCode::NOT_FOUND),
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        let engine = Router::new().route("/images/{name}/json", get(inspect));
        tokio::spawn(axum::serve(listener, Router::new().nest("/{version}", engine)).into_future());
        let client = bollard::Docker::connect_with_http(&address, 5, bollard::API_DEFAULT_VERSION);
        let api = Api::new(client.unwrap());

        let found = async |id, manifest| {
            let mut container = serde_json::from_value(json!({
                "Image": id,
                "ImageManifestDescriptor": { "digest": manifest },
                "Config": { "Image": "worker" },
                "GraphDriver": { "Name": "overlayfs", "Data": null },
            }))
            .unwrap();
            api.find_image_of(&mut container).await.ok().and(container.image)
        };
        assert_eq!(found("kept", "m0").await.as_deref(), Some("kept"));
        assert_eq!(found("forgotten", "m1").await.as_deref(), Some("rebuilt"));
        assert_eq!(found("forgotten", "m0").await, None);
    }

    #[test]
    fn a_reference_gives_its_registry_and_one_tag() {
        for (image, server, reference) in [
            ("worker", DOCKER_HUB, "worker:latest"),
            ("acme/worker:2", DOCKER_HUB, "acme/worker:2"),
            ("docker.io/acme/worker@sha256:ab", DOCKER_HUB, "docker.io/acme/worker@sha256:ab"),
            ("localhost:5000/worker", "localhost:5000", "localhost:5000/worker:latest"),
            ("registry.example/a/b:c", "registry.example", "registry.example/a/b:c"),
        ] {
            assert_eq!((registry(image), tagged(image).as_str()), (server, reference));
        }
    }
}

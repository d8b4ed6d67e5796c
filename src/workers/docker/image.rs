//! The images that pools use: their ids, and pulling those that are missing.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use anyhow::{Context, Result};
use bollard::models::ContainerInspectResponse;
use tracing::info;

use super::client::DockerClient;
use crate::workers::single_flight::SingleFlightCache;

/// An event outdates the cached id of an image at once. This limit is for missed events.
const IMAGE_ID_MAX_AGE: Duration = Duration::from_mins(1);

/// The images that are in use, by name.
#[derive(Default)]
pub struct SharedImages(Mutex<HashMap<String, Weak<SharedImage>>>);

/// An image, shared by all pools that use it so that they also share its requests.
pub struct SharedImage {
    name: String,
    id: SingleFlightCache<Option<String>>,
    pull: SingleFlightCache<()>,
}

impl SharedImages {
    pub fn get(&self, name: &str) -> Arc<SharedImage> {
        let mut images = self.0.lock().unwrap();
        if let Some(image) = images.get(name).and_then(Weak::upgrade) {
            return image;
        }
        let image = Arc::new(SharedImage {
            name: name.into(),
            id: SingleFlightCache::default(),
            pull: SingleFlightCache::default(),
        });
        images.retain(|_, image| image.strong_count() > 0);
        images.insert(name.into(), Arc::downgrade(&image));
        image
    }
}

impl SharedImage {
    /// Returns `None` if the engine does not have the image.
    pub async fn id(&self, client: &DockerClient) -> Result<Option<String>> {
        let inspect = async || Ok(client.image(&self.name).await?.and_then(|image| image.id));
        self.id.get(client.images_changed.at(), IMAGE_ID_MAX_AGE, inspect).await
    }

    /// Pulls the image if it is missing, or waits for the pull that another pool has begun. A
    /// retry is not logged.
    pub async fn pull(&self, client: &DockerClient, is_retry: bool) -> Result<()> {
        let pull = async || {
            if client.image(&self.name).await?.is_none() {
                if !is_retry {
                    info!("pulling {}", self.name);
                }
                client.pull(&self.name).await?;
            }
            client.images_changed.record();
            Ok(())
        };
        self.pull.get(None, Duration::ZERO, pull).await
    }
}

/// Updates the image id in a container's details if the engine no longer knows that id.
///
/// The containerd image store forgets an image's id when a build moves its tag, even if only the
/// build's attestation is new. The same image is then found under the tag.
pub async fn repair_stale_image_id(
    client: &DockerClient,
    container: &mut ContainerInspectResponse,
) -> Result<()> {
    let descriptor = container.image_manifest_descriptor.as_ref();
    let digest = descriptor.and_then(|descriptor| descriptor.digest.as_ref());
    let tag = container.config.as_ref().and_then(|config| config.image.as_ref());
    let (Some(id), Some(digest), Some(tag)) = (&container.image, digest, tag) else {
        return Ok(());
    };
    if client.image(id).await?.is_some() {
        return Ok(());
    }
    let tagged = client.image_with_manifests(tag).await?;
    let same_image = tagged
        .filter(|image| image.manifests.iter().flatten().any(|manifest| manifest.id == *digest))
        .context(
            "the image that the service was deployed with is no longer on this host, \
             so its container cannot be copied: run `docker compose up -d`",
        )?;
    container.image = same_image.id;
    Ok(())
}

#[cfg(test)]
mod tests {
    use axum::{Json, Router, extract::Path, http::StatusCode, routing::get};
    use serde_json::json;

    use super::*;
    use crate::workers::docker::http::HttpApi;

    /// This uses a mock, because only an engine with the containerd image store shows this.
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
        let client = DockerClient::new(Arc::new(HttpApi::new(client.unwrap())));

        let found = async |id, manifest| {
            let mut container = serde_json::from_value(json!({
                "Image": id,
                "ImageManifestDescriptor": { "digest": manifest },
                "Config": { "Image": "worker" },
                "GraphDriver": { "Name": "overlayfs", "Data": null },
            }))
            .unwrap();
            repair_stale_image_id(&client, &mut container).await.ok().and(container.image)
        };
        assert_eq!(found("kept", "m0").await.as_deref(), Some("kept"));
        assert_eq!(found("forgotten", "m1").await.as_deref(), Some("rebuilt"));
        assert_eq!(found("forgotten", "m0").await, None);
    }
}

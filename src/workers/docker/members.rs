//! Which containers belong to a pool, and what its new containers are created from.

use std::{collections::HashSet, sync::Arc};

use anyhow::{Context, Result};

use super::{
    compose,
    connection::Docker,
    deploy::{deploy_notice, foreign_service_notice},
    given_files::TemplateFiles,
    image::{SharedImage, repair_stale_image_id},
    inventory::Inventory,
    names::{self, ContainerSelector},
    observe::CachedObservation,
    ownership::Unclaimed,
    plan::{Container, ContainerRole},
    spec::ContainerSpec,
    start_queue::StartQueue,
    template::{TemplateChooser, is_held_back},
    template_backup::TemplateBackup,
    version::container_version,
};
use crate::{
    config::{PoolSettings, Target},
    model::{Count, WorkerWarning},
    workers::ConsumerLookup,
};

const FIRST_WORKER_NUMBER: u32 = 1;
/// Compose keeps the containers with the lowest numbers, and must not mistake a copy for its first.
const FIRST_COPY_NUMBER: u32 = 2;
/// Stands for the version of a container that Compose is holding back. No template has this
/// version, so the container is never started.
const HELD_BACK_VERSION: &str = "held back";
/// Stands for the version of a copy that was created before its template's files could be read.
const LACKS_FILES_VERSION: &str = "lacks files";

pub struct PoolMembers {
    docker: Docker,
    project: String,
    settings: PoolSettings,
    consumers: Arc<dyn ConsumerLookup>,
    pub selector: ContainerSelector,
    /// `None` for a Compose service.
    pub image: Option<Arc<SharedImage>>,
    /// The hash of the image and the settings of new workers, or Compose's hash of the service.
    /// `None` while there is nothing to create workers from.
    pub version: Option<String>,
    template_chooser: TemplateChooser,
    /// The container that a Compose service's new workers are copied from.
    template_id: Option<String>,
    template_files: TemplateFiles,
    deploy_notice: Option<String>,
    /// The template's settings, kept in memory in case `docker container prune` deletes it.
    template_backup: TemplateBackup,
    cached_observation: Option<CachedObservation>,
    unclaimed: Unclaimed,
    /// The pool's Compose service is another setup's, so the pool has no container of it.
    service_is_foreign: bool,
}

impl PoolMembers {
    pub fn new(
        docker: &Docker,
        project: &str,
        pool: &PoolSettings,
        consumers: Arc<dyn ConsumerLookup>,
    ) -> Self {
        let selector = docker.ownership.selector(pool);
        let image = match &pool.target {
            Target::Image(settings) => Some(docker.images.get(&settings.image)),
            _ => None,
        };
        Self {
            docker: docker.clone(),
            project: project.into(),
            settings: pool.clone(),
            consumers,
            unclaimed: Unclaimed::default(),
            service_is_foreign: false,
            selector,
            image,
            version: None,
            template_chooser: TemplateChooser::default(),
            template_id: None,
            template_files: TemplateFiles::default(),
            deploy_notice: None,
            template_backup: TemplateBackup::default(),
            cached_observation: None,
        }
    }

    /// Returns the pool's containers, oldest first, and updates [`version`](Self::version).
    pub async fn observe(&mut self, steady: bool) -> Result<Vec<Container>> {
        let observer = &self.docker.observer;
        let inventory = observer.inventory().await?;
        let consumers = Box::pin(async { self.consumers.consumers().await });
        self.unclaimed = self.docker.ownership.examine(&inventory, &self.settings, consumers).await;
        self.service_is_foreign =
            self.docker.ownership.is_foreign_service(&inventory, &self.selector);
        if self.service_is_foreign {
            self.template_backup = TemplateBackup::default();
        }
        let mut current =
            observer.observe_cached(&self.selector, &mut self.cached_observation, steady).await?;
        self.version = match (&self.settings.target, &self.image) {
            (Target::Image(settings), Some(image)) => {
                let image_id = image.id(&self.docker.client).await?;
                image_id.map(|image_id| container_version(settings, &image_id))
            }
            _ => self.choose_template(&mut current).await?,
        };
        self.outdate_copies_without_files(&inventory, &mut current);
        let mut containers = self.previous_workers(&inventory, &current).await?;
        containers.extend(current);
        Ok(containers)
    }

    /// Finds the container that a service's new workers are copied from, and returns its version.
    /// If that is itself a copy, it gets the role that protects it from removal.
    async fn choose_template(&mut self, containers: &mut [Container]) -> Result<Option<String>> {
        let Target::Compose { service } = &self.settings.target else { return Ok(None) };
        let index = self.template_chooser.choose(&self.docker.client, containers).await?;
        for (position, container) in containers.iter_mut().enumerate() {
            if is_held_back(container) {
                container.version = HELD_BACK_VERSION.into();
            } else if Some(position) == index && container.role == ContainerRole::Disposable {
                container.role = ContainerRole::Template;
            }
        }
        let template = index.map(|index| &containers[index]);
        self.template_id = template.map(|template| template.id.clone());
        self.template_files.follow(&self.docker.client, template);
        self.deploy_notice = deploy_notice(service, containers, template);
        Ok(template.map(|template| template.version.clone()))
    }

    /// Has the copies replaced that were not given all files that the template is known to have.
    fn outdate_copies_without_files(&self, inventory: &Inventory, containers: &mut [Container]) {
        let Some(files) = self.template_files.files() else { return };
        let listed = inventory.select(&self.selector).iter();
        let lacking = listed.filter(|listed| files.has_more_than(listed.given_files.as_deref()));
        let lacking: HashSet<_> = lacking.map(|listed| &listed.container.id).collect();
        for container in containers {
            if container.role == ContainerRole::Disposable && lacking.contains(&container.id) {
                container.version = LACKS_FILES_VERSION.into();
            }
        }
    }

    /// The workers from when the pool or its project had another name, or a Compose pool had an
    /// image or another service. They are replaced like any outdated worker.
    async fn previous_workers(
        &self,
        inventory: &Inventory,
        current: &[Container],
    ) -> Result<Vec<Container>> {
        let Docker { observer, ownership, .. } = &self.docker;
        let mut selectors = ownership.selectors_of_all_names(inventory, &self.settings.name);
        selectors.retain(|selector| *selector != self.selector);
        // `current` is newer than the inventory, so either may have a copy that the other lacks.
        let members = inventory.select(&self.selector).iter().map(|listed| &listed.container);
        let members: HashSet<_> = members.chain(current).map(|container| &container.id).collect();
        let listed = selectors.iter().flat_map(|selector| ownership.select(inventory, selector));
        let listed: Vec<_> = listed.filter(|it| !members.contains(&it.container.id)).collect();
        let mut previous = observer.with_states(&listed).await?;
        for container in &mut previous {
            container.from_previous_target = true;
        }
        Ok(previous)
    }

    /// Why there is nothing to create workers from, or why new workers are not as expected.
    pub fn warnings(&self) -> Vec<WorkerWarning> {
        let missing_files = self.template_files.files().and_then(|files| files.warning());
        let unclaimed = (self.unclaimed.of_0_1 > 0).then(|| {
            format!(
                "leaving alone {} that queuepace 0.1 started under this pool's name, as neither their \
                 settings nor the broker show them to be this setup's: if they are, stop them with \
                 `docker stop`",
                Count(self.unclaimed.of_0_1, "worker"),
            )
        });
        let readdressed = (self.unclaimed.of_other_address > 0).then(|| {
            format!(
                "leaving alone {} with this project's and this pool's name, and another address \
                 for the broker: if they are this setup's, run `queuepace down` with the earlier \
                 settings. If not, give the two setups different names in `project`",
                Count(self.unclaimed.of_other_address, "worker"),
            )
        });
        let foreign = self.service_is_foreign.then(|| foreign_service_notice(&self.selector));
        let notices = [foreign, self.deploy_notice.clone(), missing_files, unclaimed, readdressed];
        let mut warnings = Vec::from_iter(notices.into_iter().flatten().map(WorkerWarning::Notice));
        if let ContainerSelector::Service { project, service } = self.selector.clone()
            && self.version.is_none()
            && self.deploy_notice.is_none()
            && !self.service_is_foreign
        {
            warnings.push(WorkerWarning::NoService { project, service });
        }
        warnings
    }

    /// Saves a Compose service's template, or restores it if it was removed by force.
    pub async fn back_up_template(
        &mut self,
        containers: &[Container],
        service_is_stopped: bool,
    ) -> Result<()> {
        let files = self.template_files.files();
        self.template_backup
            .update(&self.docker, &self.selector, containers, service_is_stopped, files)
            .await
    }

    /// Queues the start of a new container for each weight. `containers` are the existing ones.
    pub async fn queue_new_workers(
        &self,
        weights: &[u32],
        containers: &[Container],
        starts: &mut StartQueue,
    ) -> Result<()> {
        if weights.is_empty() {
            return Ok(());
        }
        let Some(version) = self.version.clone() else { return Ok(()) };
        let specs = self.specs(weights).await?;
        let taken: HashSet<_> = containers.iter().map(|container| container.number).collect();
        let first =
            if self.selector.is_service() { FIRST_COPY_NUMBER } else { FIRST_WORKER_NUMBER };
        let free_numbers = (first..).filter(|number| !taken.contains(number));
        let ownership = &self.docker.ownership;
        for ((spec, &weight), number) in specs.into_iter().zip(weights).zip(free_numbers) {
            let name = names::worker_name(
                &self.project,
                &self.settings.name,
                ownership.name_scope(),
                number,
            );
            let placeholder = Container {
                // The container has no id before it is created.
                id: name.clone(),
                name,
                number,
                weight,
                version: version.clone(),
                ..Container::default()
            };
            let spec = spec.for_worker(&ownership.owner.identity, &self.settings, number, &version);
            starts.create_and_start(placeholder, spec);
        }
        Ok(())
    }

    /// A spec for each weight, or none if the Compose template has just been removed.
    async fn specs(&self, weights: &[u32]) -> Result<Vec<ContainerSpec>> {
        if let Target::Image(settings) = &self.settings.target {
            let specs = weights.iter().map(|&weight| ContainerSpec::from_image(settings, weight));
            return Ok(specs.collect());
        }
        let template_id = self.template_id.as_ref().context("nothing to copy")?;
        let Some(mut details) = self.docker.client.inspect(template_id).await? else {
            return Ok(Vec::new());
        };
        repair_stale_image_id(&self.docker.client, &mut details).await?;
        let files = self.template_files.files();
        Ok(vec![ContainerSpec { files, ..compose::copy_spec(details)? }; weights.len()])
    }
}

//! A version's files in the store: packed, compressed and cut into values that etcd will take.

use std::{collections::BTreeSet, io::Read, slice, time::Duration};

use anyhow::{Context, Result, ensure};
use etcd_client::{DeleteOptions, GetOptions};
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use limiter_host::store;
use limiter_policy::{Bundle, Policy};
use serde::{Deserialize, Serialize};

use super::{Rollout, Version, rewrite};
use crate::{Etcd, decode, encode, keys};

/// A third of what etcd takes in one request by default.
const CHUNK: usize = 512 << 10;
/// So that all the versions that are kept fit well into etcd's default 2 GiB.
const LARGEST: usize = 64 << 20;
/// Above the limits on a policy and its lists together.
const LARGEST_UNPACKED: u64 = 320 << 20;
/// For one chunk, on a slow or flooded link.
const TRANSFER: Duration = Duration::from_secs(15);
const LOST: &str = "the store has lost a part; push it again";

/// A bundle as it travels. gzip's checksum covers all of it.
pub struct Packed(Vec<u8>);

/// What allocators and operators need of a version, however long its lists are.
#[derive(Serialize, Deserialize)]
pub(super) struct Outline {
    /// A policy of the limits alone, without their addresses.
    pub limits: String,
    /// The names of the rules that can drop.
    pub rules: Vec<String>,
}

impl Packed {
    pub(super) fn of(bundle: &Bundle) -> Result<Self> {
        let mut packed = GzEncoder::new(Vec::new(), Compression::new(3));
        store::pack(slice::from_ref(bundle), &mut packed)?;
        let packed = packed.finish()?;
        ensure!(
            packed.len() <= LARGEST,
            "compressed, the policy and its lists take more than {} MiB; use shorter lists",
            LARGEST >> 20
        );
        Ok(Self(packed))
    }

    pub(super) fn chunks(&self) -> slice::Chunks<'_, u8> {
        self.0.chunks(CHUNK)
    }

    pub fn unpack(&self) -> Result<Bundle> {
        let unpack = || {
            let mut bytes = Vec::new();
            GzDecoder::new(&*self.0).take(LARGEST_UNPACKED).read_to_end(&mut bytes)?;
            store::unpack(&bytes)?.pop().context("it is empty")
        };
        unpack().context("cannot read the store's copy; push it again")
    }
}

fn root() -> String {
    format!("{}data/", keys::POLICY)
}

fn directory(version: &Version) -> String {
    format!("{}-{:08x}", version.number, version.id)
}

fn key(version: &Version, name: impl std::fmt::Display) -> String {
    format!("{}{}/{name}", root(), directory(version))
}

/// No host looks at any of this until the rollout names the version.
pub(super) async fn upload(
    etcd: &Etcd,
    version: &Version,
    bundle: &Bundle,
    packed: &Packed,
) -> Result<()> {
    let limits = rewrite::outline(bundle)?;
    limits.parse::<Policy>().context("allocators could not read this policy's limits")?;
    let outline = encode(&Outline { limits, rules: rewrite::names(bundle)? });
    ensure!(outline.len() <= 2 * CHUNK, "the limits take more than 1 MiB; list fewer ports");
    let chunks = packed.chunks().enumerate().map(|(index, chunk)| (key(version, index), chunk));
    for (key, value) in chunks.chain([(key(version, "outline"), &*outline)]) {
        let key = &*key;
        etcd.retry_within(TRANSFER, |mut client| async move { client.put(key, value, None).await })
            .await?;
    }
    Ok(())
}

pub async fn fetch(etcd: &Etcd, version: &Version) -> Result<Packed> {
    let mut packed = Vec::new();
    for index in 0..version.chunks {
        let key = &*key(version, index);
        let get = |mut client: etcd_client::Client| async move { client.get(key, None).await };
        let answer = etcd.retry_within(TRANSFER, get).await?;
        let chunk = answer.kvs().first().context(LOST)?;
        packed.extend_from_slice(chunk.value());
        ensure!(packed.len() <= LARGEST, "it takes more than {} MiB", LARGEST >> 20);
    }
    Ok(Packed(packed))
}

pub(super) async fn outline(etcd: &Etcd, version: &Version) -> Result<Outline> {
    let entry = etcd.get(&key(version, "outline")).await?;
    let entry = entry.context(LOST)?;
    decode(&entry.value)
}

pub(super) async fn discard(etcd: &Etcd, version: &Version) -> Result<()> {
    remove(etcd, &directory(version)).await
}

/// Removes retired versions, and what pushes left that were cut short. An upload under a higher
/// number than the rollout's may yet be published.
pub(super) async fn sweep(etcd: &Etcd, rollout: &Rollout) -> Result<()> {
    let (root, options) = (&*root(), &GetOptions::new().with_prefix().with_keys_only());
    let all = etcd
        .retry(|mut client| async move { client.get(root, Some(options.clone())).await })
        .await?;
    let found: BTreeSet<_> = (all.kvs().iter())
        .filter_map(|pair| pair.key_str().ok()?.strip_prefix(root)?.split('/').next())
        .collect();
    for name in found {
        let number = name.split('-').next().and_then(|number| number.parse::<u64>().ok());
        if number.is_some_and(|number| number <= rollout.latest)
            && rollout.versions().iter().all(|kept| directory(kept) != name)
        {
            remove(etcd, name).await?;
        }
    }
    Ok(())
}

async fn remove(etcd: &Etcd, directory: &str) -> Result<()> {
    let prefix = &*format!("{}{directory}/", root());
    let all = || Some(DeleteOptions::new().with_prefix());
    etcd.retry(|mut client| async move { client.delete(prefix, all()).await }).await.map(drop)
}

//! Takes queries, keys and values to where attention reads them.

use super::Lowering;
use crate::{
    Result,
    backend::{
        Buffer, Cache, CacheType,
        vulkan::{
            fuse::CacheWrites,
            kernel::{Constant, Dispatch, Kernel, parameters},
            steps::{Preparation, Rotation, Target},
        },
    },
    graph::{Heads, Value},
};

impl Lowering<'_> {
    /// The shards of a cache, as far as this program can reach.
    pub(super) fn cache(&self, heads: Heads, number: usize) -> Result<Vec<Cache>> {
        if let Some(pools) = self.pools {
            return Ok(pools.caches[&number].shards.clone());
        }
        let (cache, row_bytes) =
            (&self.bindings.caches[&number], self.bindings.cache_type.row_bytes(heads.cache_width()));
        let bytes = cache.rows(row_bytes).min(self.bindings.context) * row_bytes;
        Ok(vec![Cache::new(cache.keys.slice(0, bytes)?, cache.values.slice(0, bytes)?)])
    }

    pub(super) fn target(&self, target: Target, heads: Heads, cache: usize) -> Result<Buffer> {
        match target {
            Target::Value(value) => self.value(value),
            Target::Keys => Ok(self.cache(heads, cache)?.remove(0).keys),
            Target::Values => Ok(self.cache(heads, cache)?.remove(0).values),
        }
    }

    /// `RING`: the rows of a cache that wraps around, or else zero.
    pub(super) fn ring(&self, heads: Heads, cache: usize) -> usize {
        let row_bytes = self.bindings.cache_type.row_bytes(heads.cache_width());
        match self.pools {
            Some(pools) => pools.caches[&cache].ring_rows.unwrap_or(0),
            None => heads.window.map_or(0, |_| self.bindings.caches[&cache].rows(row_bytes)),
        }
    }

    /// `kernel`, told how many rows a shard has if there are several.
    pub(super) fn sharded(&self, kernel: Kernel, cache: usize) -> Kernel {
        let pool = self.pools.map(|pools| &pools.caches[&cache]).filter(|pool| pool.shards.len() > 1);
        pool.into_iter().fold(self.positional(kernel), |kernel, pool| kernel.with(Constant::ShardRows, pool.shard_rows))
    }

    pub(super) fn caching(&self, kernel: Kernel, heads: Heads, cache: usize) -> Kernel {
        self.sharded(kernel, cache)
            .with(Constant::Columns, heads.cache_width())
            .with(Constant::CacheBits, self.bindings.cache_type.bits())
            .with(Constant::Ring, self.ring(heads, cache))
    }

    pub(super) fn finish_heads(
        &mut self,
        parts: &[(Value, Target)],
        preparation: Preparation,
        rotation: Rotation,
        heads: Heads,
        cache: usize,
    ) -> Result<()> {
        let (operation, vectors, epsilon): (u32, Result<Vec<_>>, _) = match preparation {
            Preparation::None => (0, Ok(Vec::new()), 0.0),
            Preparation::Biases(biases) => (1, biases.iter().map(|&bias| self.vector(Some(bias))).collect(), 0.0),
            Preparation::Norms(norms) => {
                let whole_rows = norms.iter().any(|norm| norm.gain.columns != heads.size);
                (
                    2 + u32::from(whole_rows),
                    norms.iter().map(|&norm| self.gains(Some(norm))).collect(),
                    norms[0].epsilon,
                )
            }
            Preparation::AllNorms(norms) => {
                (2, norms.iter().map(|&norm| self.gains(Some(norm))).collect(), norms[0].epsilon)
            }
        };
        let (matrices, formats): (Vec<_>, Vec<_>) = vectors?.into_iter().unzip();
        let [(kernel, for_queries), (_, for_keys)] =
            [heads.queries, heads.keys].map(|count| self.per_row("finish_heads", self.tokens * count, 0));
        // For any but a cache of halves, the kernel leaves its results as they are.
        let written = if self.cache_writes == CacheWrites::Fused { CacheType::F16 } else { CacheType::Q8_0 };
        let kernel = self
            .caching(self.rotating(kernel, rotation), heads, cache)
            .with(Constant::CacheBits, written.bits())
            .with(Constant::Group, heads.queries / heads.keys)
            .with(Constant::Operation, operation)
            .with_extras([matches!(preparation, Preparation::AllNorms(_))])
            .with(Constant::VectorFormat, formats.first().copied().unwrap_or(0));
        let raw = |part: usize| self.or_step(parts.get(part).map(|part| part.0));
        let inputs = vec![raw(0)?, raw(1)?, self.value(rotation.angles)?, self.step()?, raw(2)?];
        let outputs = parts.iter().map(|part| self.target(part.1, heads, cache)).collect::<Result<_>>()?;
        let groups = for_queries + (parts.len() - 1) * for_keys;
        self.push(Dispatch {
            matrices,
            ..Dispatch::new(kernel, groups, parameters![self.tokens, epsilon], inputs, outputs)
        });
        Ok(())
    }

    pub(super) fn store(&mut self, k: Value, v: Option<Value>, heads: Heads, cache: usize) -> Result<()> {
        let span = if self.bindings.cache_type == CacheType::F16 { 2 } else { 32 };
        let (kernel, groups) = self.per_item("store_cache", self.tokens * heads.cache_width() / span);
        let kernel = self.caching(kernel, heads, cache).with_extras([v.is_none()]);
        let inputs = vec![self.value(k)?, self.or_step(v)?, self.step()?];
        for (shard, Cache { keys, values }) in self.cache(heads, cache)?.into_iter().enumerate() {
            let parameters = parameters![self.tokens, shard];
            let outputs = [keys].into_iter().chain(v.map(|_| values)).collect();
            self.push(Dispatch::new(kernel.clone(), groups, parameters, inputs.clone(), outputs));
        }
        Ok(())
    }
}

//! Made-up weights. Random bytes need no encoder, and reach every bit of a format.

use fastrand::Rng;

use super::DType;

impl DType {
    /// `count` random weights, in whole blocks. Each block's largest is from a quarter of `size` to `size`, or as
    /// near as the format comes.
    pub(crate) fn random_weights(self, count: usize, size: f32, random: &mut Rng) -> Vec<u8> {
        // Blocks come from a small pool, since finding one of the right size takes many tries.
        const POOL: usize = 61;
        let size = match self {
            // The smallest 8-bit float is 1/512, and the weights of NVFP4 reach six times their scale.
            Self::F8_E4M3 => size.max(4.0 / 512.0),
            Self::NVFP4 => size.max(12.0 / 512.0),
            _ => size,
        };
        let suitable = self.blocks_and_peaks(random).filter(|(_, peak)| (size / 4.0..=size).contains(peak));
        let pool = Vec::from_iter(suitable.take(POOL).map(|(block, _)| block));
        let mut bytes = Vec::with_capacity(self.bytes(count));
        for _ in 0..count / self.block_weights() {
            bytes.extend_from_slice(&pool[random.usize(..POOL)]);
        }
        bytes
    }

    /// A size of weights that only subnormal scales give. `None` if the format has no scales in half precision.
    pub(crate) fn subnormal_size(self) -> Option<f32> {
        if self.is_float() || matches!(self, Self::MXFP4 | Self::NVFP4) {
            return None;
        }
        // Random blocks reach about what the largest scale allows, and weights shrink in step with the scale.
        let peaks = self.blocks_and_peaks(&mut Rng::with_seed(1)).take(1000).map(|(_, peak)| peak).collect::<Vec<_>>();
        let largest = peaks.into_iter().fold(0.0, f32::max);
        let limit = largest / half::f16::MAX.to_f32() * half::f16::MIN_POSITIVE.to_f32();
        Some(match self {
            // Every block reaches its largest quant, so these need no margin. Nor can they spare one: their weights
            // are hardly larger than their scales, and sums of still smaller ones underflow in f16.
            Self::TQ1_0 | Self::TQ2_0 | Self::Q1_0 | Self::Q2_0 => limit,
            _ => limit / 2.0,
        })
    }

    /// Endless random blocks of finite weights, each with the magnitude of its largest.
    fn blocks_and_peaks(self, random: &mut Rng) -> impl Iterator<Item = (Vec<u8>, f32)> {
        let mut weights = vec![0.0; self.block_weights()];
        let attempts = std::iter::repeat_with(move || {
            let mut block = vec![0; self.bytes(weights.len())];
            random.fill(&mut block);
            if self == Self::NVFP4 {
                // Its four scales would hardly ever be small together.
                let largest = random.u8(1..127);
                block[..4].fill_with(|| random.u8(..=largest));
            }
            self.decode(&block, &mut weights);
            let peak = weights.iter().fold(0.0, |peak: f32, weight| peak.max(weight.abs()));
            weights.iter().all(|weight| weight.is_finite()).then_some((block, peak))
        });
        attempts.flatten()
    }
}

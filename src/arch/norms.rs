//! RMS norms, with a file's gains or with none.

use super::Net;
use crate::{
    DType, Result,
    graph::{Norm, Value, Weight},
};

impl Net<'_> {
    pub fn norm(&mut self, x: Value, name: &str) -> Result<Value> {
        self.norm_with(x, name, self.config.epsilon)
    }

    pub fn norm_with(&mut self, x: Value, name: &str, epsilon: f32) -> Result<Value> {
        let gain = self.weight(name, 1, self.graph.width(x))?;
        Ok(self.graph.rms_norm(x, Norm { gain, epsilon, plus_one: self.gains_plus_one }))
    }

    /// Norms each `run` of columns on its own, such as each head, all with the same gains.
    pub fn norm_runs(&mut self, x: Value, name: &str, run: usize) -> Result<Value> {
        let gain = self.weight(name, 1, run)?;
        Ok(self.graph.rms_norm(x, Norm { gain, epsilon: self.config.epsilon, plus_one: self.gains_plus_one }))
    }

    /// The same, but every column has a gain of its own.
    pub fn norm_in_groups(&mut self, x: Value, name: &str, run: usize) -> Result<Value> {
        let normed = self.plain_norm(x, run, 1.0)?;
        let gain = self.singles(&format!("{name}.weight"), self.graph.width(x), f32::from(self.gains_plus_one))?;
        Ok(self.graph.gain(normed, gain))
    }

    /// The same, but with one `factor` for all columns.
    pub fn plain_norm(&mut self, x: Value, run: usize, factor: f32) -> Result<Value> {
        let gain = self.tensors.constant(factor, run)?;
        Ok(self.graph.rms_norm(x, Norm::new(gain, self.config.epsilon)))
    }

    /// A tensor's numbers as a vector in `F32`, with `plus` added to each.
    pub fn singles(&mut self, tensor: &str, length: usize, plus: f32) -> Result<Weight> {
        let name = self.named(tensor);
        let is_ready =
            self.tensors.index.tensors.get(&name).is_some_and(|it| it.dtype == DType::F32 && it.shape == [length]);
        if is_ready && plus == 0.0 {
            return self.tensors.matrix(&name, 1, length);
        }
        let add = move |sources: &[Vec<f32>]| sources[0].iter().map(|number| number + plus).collect();
        self.tensors.computed(&name, [1, length], &[(name.clone(), length)], add)
    }
}

//! The buffers of values that are done with, kept for the next.

#[derive(Default)]
pub(super) struct Spares {
    /// From small to large.
    buffers: Vec<Vec<f32>>,
}

impl Spares {
    /// `length` numbers, of any value.
    pub fn take(&mut self, length: usize) -> Vec<f32> {
        let fitting = self.buffers.partition_point(|buffer| buffer.capacity() < length);
        if fitting == self.buffers.len() {
            // The new one replaces the largest, so that there are never more than were in use at once.
            self.buffers.pop();
            return vec![0.0; length];
        }
        let mut buffer = self.buffers.remove(fitting);
        buffer.resize(length, 0.0);
        buffer
    }

    pub fn give(&mut self, buffer: Vec<f32>) {
        if buffer.capacity() > 0 {
            self.buffers.insert(self.buffers.partition_point(|it| it.capacity() < buffer.capacity()), buffer);
        }
    }
}

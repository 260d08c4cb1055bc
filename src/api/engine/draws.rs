//! Draws a pass's tokens. Each row is sampled as if it were alone, and a draft counts for as long as it says the same.

use super::Engine;
use crate::{Event, Logprobs, RequestId, Result, StopReason, engine::Entry};

/// A grammar that forces more than this gets a pass in between, so that the other requests go on.
const MOST_FORCED: usize = 64;

/// How far the draws of one entry have come.
#[derive(Default)]
struct Verdict {
    /// Tokens of its draft.
    accepted: usize,
    /// Whether its further rows follow from a token that was not drawn.
    is_closed: bool,
    /// What ends its request, if anything does.
    ending: Option<Result<StopReason>>,
}

impl Engine {
    /// `draws` are rows, each with its place among the `entries`. Returns how much of each entry's draft was right.
    pub(super) fn draw_all(&mut self, entries: &[Entry], draws: &[(usize, usize)]) -> Result<Vec<usize>> {
        // The devices are still at work on the pass.
        for entry in entries.iter().filter(|entry| entry.draws) {
            self.requests.entry(entry.request).and_modify(|running| running.reply.prepare_draw());
        }
        let mut verdicts = Vec::from_iter(entries.iter().map(|_| Verdict::default()));
        let together = self.executor.layout.sizes.logit_rows;
        let mut runs = draws.chunk_by(|a, b| a.0 + 1 == b.0).flat_map(|neighbours| neighbours.chunks(together));
        let drawn = runs.try_for_each(|run| self.draw_rows(run, entries, &mut verdicts));
        // Those that got their tokens before a device failed must still end.
        let accepted = verdicts.iter().map(|verdict| verdict.accepted).collect();
        entries
            .iter()
            .zip(verdicts)
            .filter(|(_, verdict)| verdict.is_closed)
            .for_each(|(entry, verdict)| self.conclude(entry, verdict));
        drawn.map(|()| accepted)
    }

    /// For consecutive rows.
    fn draw_rows(&mut self, draws: &[(usize, usize)], entries: &[Entry], verdicts: &mut [Verdict]) -> Result<()> {
        let candidates = |&(_, index): &(usize, usize)| self.requests[&entries[index].request].candidates();
        let top_k = draws.iter().try_fold(1, |most, draw| Some(candidates(draw)?.max(most)));
        let first_row = draws[0].0;
        let mut numbers = Vec::new();
        self.executor.logits(first_row..first_row + draws.len(), top_k, &mut numbers)?;
        for (&(_, index), row) in draws.iter().zip(numbers.chunks(numbers.len() / draws.len())) {
            let Entry { request, draft, .. } = &entries[index];
            let verdict = &mut verdicts[index];
            if !verdict.is_closed {
                verdict.ending = self.draw(*request, row, top_k.is_some()).transpose();
                let is_right = verdict.ending.is_none()
                    && self.scheduler.sequence(*request).0.last() == draft.get(verdict.accepted);
                verdict.accepted += usize::from(is_right);
                verdict.is_closed = !is_right;
            }
        }
        Ok(())
    }

    fn conclude(&mut self, entry: &Entry, Verdict { accepted, ending, .. }: Verdict) {
        let id = entry.request;
        self.scheduler.settle(entry, accepted);
        if let Some(running) = self.requests.get_mut(&id) {
            running.guesser.learn(entry.draft.len(), accepted);
            running.drafts.passes += 1;
            running.drafts.drafted += entry.draft.len();
            running.drafts.accepted += accepted;
        }
        match ending.or_else(|| self.look_ahead(id).transpose()) {
            None => {}
            Some(Ok(reason)) => self.end(id, reason, None),
            Some(Err(error)) => self.end(id, StopReason::Failed, Some(error)),
        }
    }

    /// `row` has a request's logits, or else its candidates. Returns what ends the request, if anything does.
    fn draw(&mut self, id: RequestId, row: &[f32], has_candidates: bool) -> Result<Option<StopReason>> {
        let Some(running) = self.requests.get_mut(&id) else { return Ok(None) };
        if running.reply.is_at_limit() {
            return Ok(Some(StopReason::TokenLimit));
        }
        let (tokens, _) = self.scheduler.sequence(id);
        let token = if has_candidates { running.reply.sampler.draw(row)? } else { running.reply.draw(tokens, row)? };
        let logprobs = running.logprobs.map(|count| Logprobs::new(row, token, count));
        self.append(id, token, logprobs)
    }

    /// Appends the tokens that a grammar forces, and prepares the next draft.
    fn look_ahead(&mut self, id: RequestId) -> Result<Option<StopReason>> {
        for _ in 0..MOST_FORCED {
            // Log-probabilities need the logits of every token.
            let running = self.requests.get_mut(&id).filter(|running| running.logprobs.is_none());
            let Some(token) = running.map_or(Ok(None), |running| running.reply.draw_forced())? else { break };
            if let Some(reason) = self.append(id, token, None)? {
                return Ok(Some(reason));
            }
        }
        let positions_left = self.context() - self.scheduler.sequence(id).0.len();
        if let Some(running) = self.requests.get_mut(&id).filter(|_| self.drafts.is_some()) {
            // A pass gives one token more than its draft has.
            running.guesser.most_tokens = positions_left.min(running.reply.tokens_left() - 1);
            if !running.tokens_only {
                running.guesser.forced = running.reply.likely_tokens(self.model.tokenizer()?);
            }
        }
        Ok(None)
    }

    /// Returns what ends the request, if anything does.
    fn append(&mut self, id: RequestId, token: u32, logprobs: Option<Logprobs>) -> Result<Option<StopReason>> {
        let is_full = self.scheduler.sequence(id).0.len() == self.context();
        let Some(running) = self.requests.get_mut(&id) else { return Ok(None) };
        let text = match running.tokens_only {
            true => {
                running.reply.tokens.push(token);
                String::new()
            }
            false => running.reply.push(token, self.model.tokenizer()?),
        };
        running.drafts.tokens += 1;
        self.events.push(Event::Token { request: id, token, text, logprobs });
        let at_limit = running.reply.is_at_limit().then_some(StopReason::TokenLimit);
        let reason = running.reply.stop_reason.or(at_limit).or(is_full.then_some(StopReason::ContextFull));
        if reason.is_none() {
            self.scheduler.push_token(id, token);
        }
        Ok(reason)
    }
}

package main

import (
	"context"
	"fmt"
	"io"
	"time"

	"github.com/weir/weir/internal/fleet"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/store"
)

// steer runs pause, resume or reset on each key, and says so as each is done.
func (o *options) steer(ctx context.Context, f *fleet.Fleet, w io.Writer) error {
	entries, err := o.choose(ctx, f)
	if err != nil {
		return err
	}
	if len(entries) == 0 {
		return fmt.Errorf("no keys under the prefix %q", o.prefix)
	}
	for _, e := range entries {
		var done string
		switch o.command {
		case "pause":
			done, err = "paused for "+o.pause.String(), pause(ctx, f, e.Key, o.pause)
		case "resume":
			done, err = "resumed", resume(ctx, f, e.Key)
		case "reset":
			done, err = "reset", reset(ctx, f, e)
		}
		if err != nil {
			return fmt.Errorf("%s %s: %w", o.command, show(e.Key), err)
		}
		fmt.Fprintf(w, "%s: %s\n", show(e.Key), done)
	}
	return nil
}

func pause(ctx context.Context, f *fleet.Fleet, key string, d time.Duration) error {
	return f.EditKeyNote(ctx, key, d, editing(func(n *policy.KeyNote, now store.Micros) { n.Paused = now + store.Span(d) }))
}

func resume(ctx context.Context, f *fleet.Fleet, key string) error {
	if err := f.RaiseEpoch(ctx, key); err != nil {
		return err
	}
	return f.EditKeyNote(ctx, key, 0, editing(func(n *policy.KeyNote, _ store.Micros) { n.Paused = 0 }))
}

// reset lifts the pause last, so that the first calls find all else cleared.
func reset(ctx context.Context, f *fleet.Fleet, e fleet.Entry) error {
	// Which budgets exist stays known; the new epoch voids what was left of them.
	unlearn := editing(func(n *policy.Note, _ store.Micros) { *n = policy.Note{Budgets: n.Budgets} })
	for _, partition := range e.Partitions {
		if err := f.EditNote(ctx, e.Key, partition, unlearn); err != nil {
			return err
		}
	}
	if err := f.RaiseEpoch(ctx, e.Key); err != nil {
		return err
	}
	return f.EditKeyNote(ctx, e.Key, 0, editing(func(n *policy.KeyNote, _ store.Micros) { *n = policy.KeyNote{} }))
}

func editing[T policy.Shared](change func(note *T, now store.Micros)) fleet.Edit {
	return func(old string, now store.Micros) string {
		note := policy.Decode[T](old)
		change(&note, now)
		return policy.Encode(note)
	}
}

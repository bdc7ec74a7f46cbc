package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/weir/weir/internal/fleet"
)

const (
	// A roll call costs Redis a script call from each replica for each key, so
	// a longer list goes by the replicas' last reports.
	maxRollCall  = 100
	rollCallWait = 100 * time.Millisecond

	clearScreen = "\x1b[H\x1b[2J"
)

func (o *options) status(ctx context.Context, f *fleet.Fleet, stdout, stderr io.Writer) error {
	last, err := o.look(ctx, f)
	if err != nil {
		return err
	}
	if err := o.print(stdout, last); err != nil || !o.watch {
		return err
	}
	ticker := time.NewTicker(o.every)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-ticker.C:
		}
		switch s, err := o.look(ctx, f); {
		case err == nil:
			s.measure(last)
			last = s
			if err := o.print(stdout, s); err != nil {
				return err
			}
		case ctx.Err() == nil:
			complain(stderr, err) // and go on, since a failover is worth watching
		}
	}
}

func (o *options) look(ctx context.Context, f *fleet.Fleet) (*snapshot, error) {
	entries, err := o.choose(ctx, f)
	if err != nil {
		return nil, err
	}
	rollCall(ctx, f, entries)
	s := &snapshot{Time: time.Now().UTC().Truncate(time.Millisecond), Keys: make([]keyStatus, len(entries))}
	for i, e := range entries {
		state, err := f.Read(ctx, e)
		if err != nil {
			return nil, err
		}
		s.Keys[i] = describe(&state)
	}
	return s, nil
}

// rollCall has the replicas state their queues, which they do not while they
// are idle, held or paused. If it fails, the ages of their reports show that.
func rollCall(ctx context.Context, f *fleet.Fleet, entries []fleet.Entry) {
	if len(entries) == 0 || len(entries) > maxRollCall {
		return
	}
	for _, e := range entries {
		if f.RollCall(ctx, e.Key) != nil {
			return
		}
	}
	time.Sleep(rollCallWait)
}

func (o *options) print(w io.Writer, s *snapshot) error {
	if o.json {
		return writeJSON(w, s)
	}
	if o.watch {
		if isTerminal(w) {
			fmt.Fprint(w, clearScreen)
		}
		fmt.Fprintf(w, "%s\n\n", s.Time.Format(time.RFC3339))
	}
	if len(s.Keys) == 0 {
		fmt.Fprintf(w, "No keys under the prefix %q.\n", o.prefix)
	}
	return writeText(w, s)
}

func isTerminal(w io.Writer) bool {
	f, ok := w.(*os.File)
	if !ok {
		return false
	}
	info, err := f.Stat()
	return err == nil && info.Mode()&os.ModeCharDevice != 0
}

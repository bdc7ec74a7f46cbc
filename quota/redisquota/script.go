package redisquota

import (
	"context"
	_ "embed" // for the scripts
	"fmt"
	"os"
	"time"

	"github.com/redis/go-redis/v9"
)

var (
	//go:embed lua/record.lua
	recordLua string
	//go:embed lua/counter.lua
	counterLua string
	//go:embed lua/ticket.lua
	ticketLua string
	//go:embed lua/draw.lua
	drawLua string
	//go:embed lua/exchange.lua
	exchangeLua string
	//go:embed lua/rejoin.lua
	rejoinLua string

	exchangeScript = newScript(recordLua + counterLua + ticketLua + drawLua + exchangeLua)
	rejoinScript   = newScript(rejoinLua)
)

type script struct{ source, hash string }

func newScript(source string) script { return script{source, redis.NewScript(source).Hash()} }

// once is a command that the client does not send again, whatever its settings:
// a script whose reply was lost may have run.
type once struct{ *redis.Cmd }

func (once) NoRetry() bool { return true }

// run runs a script at most once. It gives up on the reply after timeout, which
// a client left to itself does not: by default it ignores its context. If
// Redis has answered anything else meanwhile, it waits for that many timeouts.
func (s *Store) run(ctx context.Context, timeout time.Duration, timeouts int, sc script, keys []string, args ...any) (any, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	done, answers := make(chan *redis.Cmd, 1), s.answers.Load()
	go func() {
		cmd := s.eval(ctx, "evalsha", sc.hash, keys, args)
		if redis.HasErrorPrefix(cmd.Err(), "NOSCRIPT") {
			s.answers.Add(1)
			cmd = s.eval(ctx, "eval", sc.source, keys, args)
		}
		done <- cmd
	}()

	// The wait comes in parts so that a stall of this process, during which
	// no reply could be read, uses up only one of them.
	const parts = 4
	timer := time.NewTimer(timeout / parts)
	defer timer.Stop()
	for part := 0; part < parts || part < parts*timeouts && s.answers.Load() != answers; part++ {
		select {
		case cmd := <-done:
			return cmd.Result()
		case <-s.ctx.Done():
			return nil, errClosed
		case <-timer.C:
			timer.Reset(timeout / parts)
		}
	}
	return nil, fmt.Errorf("no answer from Redis within %v: %w", timeout, os.ErrDeadlineExceeded)
}

func (s *Store) eval(ctx context.Context, verb, body string, keys []string, args []any) *redis.Cmd {
	const firstKey = 3
	words := append(make([]any, 0, firstKey+len(keys)+len(args)), verb, body, len(keys))
	for _, key := range keys {
		words = append(words, key)
	}
	cmd := redis.NewCmd(ctx, append(words, args...)...)
	cmd.SetFirstKeyPos(firstKey)
	if err := s.client.Process(ctx, once{cmd}); err != nil {
		cmd.SetErr(err)
	} else {
		s.answers.Add(1)
	}
	return cmd
}

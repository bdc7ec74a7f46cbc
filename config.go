package weir

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"reflect"
	"slices"
	"time"

	"github.com/weir/weir/headers"
	"github.com/weir/weir/internal/admit"
	"github.com/weir/weir/quota"
	"github.com/weir/weir/retry"
)

// Config describes a [Transport]. The zero value works: it learns each host's
// limit from the replies.
//
// Its functions are called concurrently and outside all locks. They must not
// change the request, nor close the Transport.
type Config struct {
	// Base sends each attempt once it leaves the queue, so a request signer
	// belongs here. If nil, it is [http.DefaultTransport] as of New.
	Base http.RoundTripper

	// Limits are ceilings for each key; all hold at once. Without any, only
	// what the server says and does sets the pace.
	Limits []quota.Limit

	// Routes treat some requests differently. The most specific match applies.
	Routes []Route

	// Store is where replicas count together. If nil, this Transport counts
	// alone.
	Store quota.Store

	// Key names a request's downstream. Each key has its own queue, breaker
	// and Limits. Keys appear in errors, events and the Store, so they must not
	// be secret. If nil, it is [ByHost].
	Key func(*http.Request) string

	// Partition names the account that the downstream counts a request
	// against. Each has its own holds and learned pace, so one account's 429
	// does not stop the rest. It may be secret: only a digest is shown or
	// stored. If nil, a key has one partition.
	Partition func(*http.Request) string

	// PartitionLimits looks up a partition's own limits, such as those of its
	// tier, which hold together with Limits. It runs on its own goroutine, once
	// at a time for each partition, and must return when ctx ends, which is
	// after 5 s at most. A partition's first calls wait for it, as far as
	// MaxWait allows but for 20 ms at least; later ones use the cached answer
	// while it is refreshed. If it fails, the last good answer stands, or else
	// no limits. At most MaxPartitions answers are kept. If nil, partitions have
	// no limits of their own.
	PartitionLimits func(ctx context.Context, key, partition string) ([]quota.Limit, error)

	// PartitionLimitsTTL is how soon PartitionLimits is asked again about a
	// partition in use. A new answer reaches calls that are already waiting.
	// Zero means one minute.
	PartitionLimitsTTL time.Duration

	// MaxQueue is how many calls may wait for each key. Zero means 10,000.
	MaxQueue int

	// MaxWait bounds a call's total waiting, in the queue and between attempts.
	// Zero means 5 minutes; negative, no bound but the context's.
	MaxWait time.Duration

	// MaxHold is the longest that one reply can stop other calls. A call that
	// is told to wait longer is not retried. Zero means one hour.
	MaxHold time.Duration

	// MaxKeys is how many keys are tracked at once, and MaxPartitions how many
	// partitions of each. Idle ones are forgotten; a call that needs one more
	// gets [ErrQueueFull]. Zero means 1,000,000.
	MaxKeys, MaxPartitions int

	// Retry says how often and how soon calls are sent again. The zero value
	// makes up to four attempts.
	Retry retry.Policy

	// Learning says how replies set the pace. The zero value uses all that the
	// server allows.
	Learning Learning

	// Breaker says when to stop calling a downstream that keeps failing. The
	// zero value is a working breaker.
	Breaker Breaker

	// Classify corrects what [headers.Parse] made of a reply, for an API with
	// ways of its own. It must not read resp.Body, nor keep bodyPrefix, which
	// is the start of the body on a 400, 403 or 429 and otherwise nil. Setting
	// NotApplied lets even a POST be sent again. If nil, the report stands.
	Classify func(resp *http.Response, bodyPrefix []byte, report headers.Report) headers.Report

	// Fallback may answer a call that weir refuses, from a cache for instance,
	// or return nil to let the refusal stand. It is not asked when there is a
	// real response to return, when the context has ended, or when the outcome
	// is unknown. If nil, refusals are errors.
	Fallback func(req *http.Request, refusal *Error) *http.Response

	// OnEvent is told of every [Event], and should return quickly. An event
	// about one call comes with that call's context. If nil, none is reported.
	OnEvent func(context.Context, Event)

	// Logger gets the same events, at most a few a second of each kind. If
	// nil, nothing is logged.
	Logger *slog.Logger
}

// Learning says how replies set the pace. Whatever it says, a wait that the
// server states is obeyed and no configured limit is exceeded.
type Learning struct {
	_ [0]func() // not comparable, so that fields of any type can be added

	// Disabled ignores stated budgets and infers no pace from refusals.
	Disabled bool

	// NoProbing never tries a faster pace than one learned from refusals. It is
	// for APIs that ban clients for being refused.
	NoProbing bool

	// Reserve is the share of each stated budget that is left to other
	// consumers, from 0 to below 1. Zero leaves none.
	Reserve float64
}

// Breaker says when a key's circuit opens. While it is open, calls fail at once
// with [ErrCircuitOpen]; after the cool-down one call probes the server.
type Breaker struct {
	_ [0]func() // not comparable, so that fields of any type can be added

	// Disabled keeps the circuit closed.
	Disabled bool

	// FailureRatio is the share of recent calls that must fail, by a server
	// error, a transport error or an attempt timeout. It is at most 1. Zero
	// means 0.5.
	FailureRatio float64

	// MinCalls is how many recent calls it takes to judge, at most 64. Zero
	// means 10.
	MinCalls int

	// Cooldown is how long the circuit stays open at first. Zero means 5 s, or
	// MaxCooldown if that is less.
	Cooldown time.Duration

	// MaxCooldown is as far as failed probes double the cool-down. Zero means
	// 60 s, or Cooldown if that is more.
	MaxCooldown time.Duration
}

const maxBreakerCalls = 64

// validate checks all but the routes, which are checked as they are compiled.
func (c *Config) validate() error {
	if err := cmp.Or(
		notTypedNil("Base", reflect.ValueOf(c.Base)),
		notTypedNil("Store", reflect.ValueOf(c.Store)),
		validateLimits("Limits", c.Limits),
		notNegative("PartitionLimitsTTL", c.PartitionLimitsTTL),
		notNegative("MaxQueue", c.MaxQueue),
		notNegative("MaxHold", c.MaxHold),
		notNegative("MaxKeys", c.MaxKeys),
		notNegative("MaxPartitions", c.MaxPartitions),
		notNegative("Breaker.Cooldown", c.Breaker.Cooldown),
		notNegative("Breaker.MaxCooldown", c.Breaker.MaxCooldown),
	); err != nil {
		return err
	}
	if err := c.Retry.Validate(); err != nil {
		return fmt.Errorf("Retry.%w", err)
	}
	// The ranges are written so that NaN is outside them.
	switch b := c.Breaker; {
	case c.PartitionLimits != nil && c.Partition == nil:
		return fieldError("PartitionLimits", "set", "it needs Partition to say whose limits to look up")
	case !(c.Learning.Reserve >= 0 && c.Learning.Reserve < 1):
		return fieldError("Learning.Reserve", fmt.Sprint(c.Learning.Reserve), "it must be from 0 to below 1")
	case c.Learning.Reserve > 0 && c.Learning.Disabled:
		return fieldError("Learning.Reserve", "set", "Learning.Disabled ignores the budgets that it is a share of")
	case !(b.FailureRatio >= 0 && b.FailureRatio <= 1):
		return fieldError("Breaker.FailureRatio", fmt.Sprint(b.FailureRatio), "it must be from 0 to 1")
	case b.MinCalls < 0 || b.MinCalls > maxBreakerCalls:
		return fieldError("Breaker.MinCalls", fmt.Sprint(b.MinCalls), fmt.Sprint("it must be from 0 to ", maxBreakerCalls))
	case b.MaxCooldown > 0 && b.MaxCooldown < b.Cooldown:
		return fieldError("Breaker.MaxCooldown", b.MaxCooldown.String(), "it must be at least Breaker.Cooldown")
	}
	return nil
}

func fieldError(field, value, rule string) error {
	return fmt.Errorf("%s is %s; %s", field, value, rule)
}

func notNegative[N int | time.Duration](field string, n N) error {
	if n < 0 {
		return fieldError(field, fmt.Sprint(n), "it must not be negative")
	}
	return nil
}

// notTypedNil catches the result of a failed constructor, which would
// otherwise panic on first use.
func notTypedNil(field string, v reflect.Value) error {
	if kind := v.Kind(); (kind == reflect.Pointer || kind == reflect.Func) && v.IsNil() {
		return fieldError(field, "a nil "+v.Type().String(), "leave it unset for the default")
	}
	return nil
}

func validateLimits(field string, limits []quota.Limit) error {
	for i, l := range limits {
		if err := l.Validate(); err != nil {
			return fmt.Errorf("%s[%d]: %w", field, i, err)
		}
	}
	return nil
}

// resolved returns c with its defaults spelled out, sharing no slice with it.
func (c Config) resolved() Config {
	if c.Base == nil {
		c.Base = http.DefaultTransport
	}
	if c.Key == nil {
		c.Key = ByHost
	}
	c.Limits = slices.Clone(c.Limits)
	c.Routes = nil // the router has its own copy
	c.PartitionLimitsTTL = cmp.Or(c.PartitionLimitsTTL, time.Minute)
	c.MaxQueue = cmp.Or(c.MaxQueue, 10_000)
	c.MaxWait = cmp.Or(c.MaxWait, 5*time.Minute)
	c.MaxHold = cmp.Or(c.MaxHold, time.Hour)
	c.MaxKeys = cmp.Or(c.MaxKeys, 1_000_000)
	c.MaxPartitions = cmp.Or(c.MaxPartitions, 1_000_000)
	c.Retry = c.Retry.Resolved()

	b := &c.Breaker
	b.FailureRatio = cmp.Or(b.FailureRatio, 0.5)
	b.MinCalls = cmp.Or(b.MinCalls, 10)
	b.MaxCooldown = cmp.Or(b.MaxCooldown, max(time.Minute, b.Cooldown))
	b.Cooldown = cmp.Or(b.Cooldown, min(5*time.Second, b.MaxCooldown))
	return c
}

// forShaper returns the shaper's part of a resolved Config.
func (c *Config) forShaper(o *observer) *admit.Config {
	cfg := &admit.Config{
		Limits:        c.Limits,
		MaxQueue:      c.MaxQueue,
		MaxKeys:       c.MaxKeys,
		MaxPartitions: c.MaxPartitions,
		MaxHold:       c.MaxHold,
		NoLearning:    c.Learning.Disabled,
		NoProbing:     c.Learning.NoProbing,
		Reserve:       c.Learning.Reserve,
		Breaker: admit.Breaker{
			Disabled: c.Breaker.Disabled, FailureRatio: c.Breaker.FailureRatio, MinCalls: c.Breaker.MinCalls,
			Cooldown: c.Breaker.Cooldown, MaxCooldown: c.Breaker.MaxCooldown,
		},
	}
	if c.Store != nil {
		cfg.Backend = c.Store.Backend()
	}
	if o != nil {
		cfg.Observe = o.changed
	}
	return cfg
}

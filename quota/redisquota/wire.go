package redisquota

import (
	"encoding/json"
	"errors"
	"fmt"
	"strconv"

	"github.com/weir/weir/internal/fleet"
	"github.com/weir/weir/internal/store"
)

// request is an exchange as the script reads it.
type request struct {
	*store.Exchange
	Counters []counter
	// Until is when the replica stops waiting, on Redis's clock. Slots granted
	// after that would go unused.
	Until store.Micros `json:",omitzero"`
}

type counter struct {
	*store.Counter
	// Plan is JSON that the script stores as it is, with all its digits.
	Plan string `json:",omitzero"`
	claim
}

func (s *Store) encode(x *store.Exchange, m *mirror) (keys []string, args []any, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	record := s.layout.Record(x.Key)
	keys = append(make([]string, 0, 3+len(x.Counters)),
		record, record+fleet.ReplicasSuffix, record+fleet.PartitionSuffix+x.Partition)
	r, now := request{Exchange: x, Counters: make([]counter, len(x.Counters))}, m.now()
	if m.replicas > 0 { // Redis has answered, so its clock is known
		r.Until = now + store.Span(s.cfg.Timeout)
	}
	for i := range x.Counters {
		c := &x.Counters[i]
		keys = append(keys, record+fleet.CounterSuffix+c.Name)
		r.Counters[i] = counter{Counter: c, claim: m.claim(c, now)}
		if c.Plan != (store.Plan{}) {
			plan, planErr := json.Marshal(c.Plan)
			r.Counters[i].Plan, err = string(plan), errors.Join(err, planErr)
		}
	}
	text, textErr := json.Marshal(r)
	if err = errors.Join(err, textErr); err != nil {
		return nil, nil, fmt.Errorf("redisquota: %w", err)
	}
	return keys, []any{text, s.layout.Channel(), fleet.Tag(x.Key)}, nil
}

// decode puts the script's reply in x and m. A malformed one changes neither.
func decode(reply any, x *store.Exchange, m *mirror) error {
	var malformed bool
	top := reader{[]any{reply}, &malformed}
	r, y := top.list(), *x
	y.Result = store.Result{
		Now: r.micros(), Bound: int(r.number()), Due: r.micros(), Back: r.micros(),
		Passed: r.number() != 0, News: store.News(r.number()), Slots: x.Slots[:0],
	}
	y.Epoch, y.KeyNote, y.Note = int64(r.number()), r.note(), r.note()
	y.Hold, y.Seq, y.Wasted = r.micros(), r.number(), r.number()
	keySeq, replicas := r.number(), int(r.number())
	for runs := r.list(); len(runs.values) > 0; {
		at, n := runs.micros(), int(runs.number())
		for range min(n, x.Want+x.Spare-len(y.Slots)) {
			y.Slots = append(y.Slots, at)
		}
	}
	reports, list := make([]report, len(x.Counters)), r.list()
	for i := range reports {
		reports[i] = list.report(y.Now)
	}
	if malformed || y.Bound >= len(x.Counters) {
		return errors.New("malformed reply from Redis")
	}

	*x = y
	m.mu.Lock()
	defer m.mu.Unlock()
	m.hear(x, keySeq, replicas)
	for i, rep := range reports {
		c := &x.Counters[i]
		switch c.Used = rep.level; c.Kind {
		case store.Stated:
			c.Plan = rep.plan
		case store.Leaky, store.Token:
			rep.balance.Used = rep.level
		default:
		}
		m.record(c, rep.born, rep.balance)
	}
	return nil
}

// A report is what the script says of one counter.
type report struct {
	level   float64
	born    store.Micros
	balance store.Balance
	plan    store.Plan
}

// A reader takes values from a reply in order. One that is missing or of the
// wrong type reads as zero, and marks the reply as malformed.
type reader struct {
	values    []any
	malformed *bool
}

func next[T any](r *reader) (v T) {
	ok := len(r.values) > 0
	if ok {
		v, ok = r.values[0].(T)
		r.values = r.values[1:]
	}
	r.check(ok)
	return v
}

func (r *reader) check(ok bool)        { *r.malformed = *r.malformed || !ok }
func (r *reader) list() reader         { return reader{next[[]any](r), r.malformed} }
func (r *reader) micros() store.Micros { return store.Micros(r.number()) }
func (r *reader) note() store.Note     { return store.Note{Gen: int64(r.number()), Data: next[string](r)} }

// number reads an integer, or the text in which the script sends any other.
func (r *reader) number() float64 {
	v := next[any](r)
	if n, ok := v.(int64); ok {
		return float64(n)
	}
	text, _ := v.(string)
	n, err := strconv.ParseFloat(text, 64)
	r.check(err == nil)
	return n
}

func (r *reader) report(now store.Micros) report {
	f := r.list()
	rep := report{
		level: f.number(), born: f.micros(),
		balance: store.Balance{AsOf: now, Used: f.number(), Prev: f.number(), End: f.micros()},
	}
	if plan := next[string](&f); plan != "" {
		r.check(json.Unmarshal([]byte(plan), &rep.plan) == nil)
	}
	return rep
}

package resend

import (
	"testing"
	"time"
)

func spendAll(b *Budget, key string, now time.Time) (n int) {
	for n < 1000 && b.Spend(key, now) {
		n++
	}
	return n
}

func TestBudgetRefillsWithTimeUpToItsSize(t *testing.T) {
	b, start := NewBudget(10, 1), time.Unix(0, 0)
	for _, step := range []struct {
		at   time.Duration
		want int
	}{{0, 10}, {9 * time.Second, 0}, {35 * time.Second, 3}, {time.Second, 0}, {time.Hour, 10}} {
		if got := spendAll(b, "a", start.Add(step.at)); got != step.want {
			t.Errorf("at %v there were %d retries, want %d", step.at, got, step.want)
		}
	}
}

func TestBudgetRemembersOnlySoManyDebts(t *testing.T) {
	b, now := NewBudget(10, 1), time.Unix(0, 0)
	if !b.Spend("a", now) || b.Spend("b", now) {
		t.Error("want room for one key alone")
	}
	if b.Earn("b", now.Add(refillTime)); b.debts != nil {
		t.Errorf("a paid debt is remembered: %v", b.debts)
	}
}

func TestNegativeBudgetHasNoBound(t *testing.T) {
	if got := spendAll(NewBudget(-1, 1), "a", time.Unix(0, 0)); got != 1000 {
		t.Errorf("it ran out after %d retries", got)
	}
}

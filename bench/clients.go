package main

import (
	"context"
	"net/http"
	"testing"
	"time"

	awsretry "github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/aws/smithy-go"
	"github.com/aws/smithy-go/middleware"
	"github.com/failsafe-go/failsafe-go"
	"github.com/failsafe-go/failsafe-go/circuitbreaker"
	"github.com/failsafe-go/failsafe-go/failsafehttp"
	"github.com/failsafe-go/failsafe-go/ratelimiter"
	"github.com/hashicorp/go-retryablehttp"
	"github.com/sony/gobreaker/v2"
	"golang.org/x/time/rate"

	"github.com/weir/weir"
	"github.com/weir/weir/quota"
)

// A client is weir or one of its peers.
type client struct {
	name string
	// wrap builds it over base, told a limit in calls a second, or 0 for none.
	wrap func(tb testing.TB, base http.RoundTripper, limit int) http.RoundTripper
}

var (
	weirClient      = client{"weir", weirWith(weir.Config{})}
	rateClient      = client{"x/time/rate", wrapRate}
	retryableClient = client{"go-retryablehttp", wrapRetryable}
	stackClient     = client{"usual stack", wrapStack}
	failsafeClient  = client{"failsafe-go", wrapFailsafe}
	awsClient       = client{"AWS adaptive", wrapAWS}

	// untold need no limit, and told can be given one. Both start with weir.
	untold = []client{weirClient, awsClient, retryableClient, failsafeClient}
	told   = []client{weirClient, rateClient, stackClient, failsafeClient}
)

// owes returns g if c is weir. Peers have no targets.
func (c client) owes(g goal) goal {
	if c.name != weirClient.name {
		return goal{}
	}
	return g
}

func weirWith(cfg weir.Config) func(testing.TB, http.RoundTripper, int) http.RoundTripper {
	return func(tb testing.TB, base http.RoundTripper, limit int) http.RoundTripper {
		cfg := cfg
		cfg.Base = base
		if limit > 0 {
			cfg.Limits = []quota.Limit{quota.PerSecond(int64(limit))}
		}
		return newWeir(tb, cfg)
	}
}

func newWeir(tb testing.TB, cfg weir.Config) *weir.Transport {
	transport, err := weir.New(cfg)
	must(tb, err)
	tb.Cleanup(func() { transport.Close() })
	return transport
}

// newLimiter spaces calls evenly. Its burst is 10 ms' worth, without which it
// could not make up for late timers at high rates.
func newLimiter(limit int) *rate.Limiter {
	return rate.NewLimiter(rate.Limit(limit), max(1, limit/100))
}

func wrapRate(_ testing.TB, base http.RoundTripper, limit int) http.RoundTripper {
	limiter := newLimiter(limit)
	return roundTripFunc(func(req *http.Request) (*http.Response, error) {
		if err := limiter.Wait(req.Context()); err != nil {
			return nil, err
		}
		return base.RoundTrip(req)
	})
}

// wrapRetryable keeps the defaults: five attempts, obeying Retry-After.
func wrapRetryable(_ testing.TB, base http.RoundTripper, _ int) http.RoundTripper {
	c := retryablehttp.NewClient()
	c.HTTPClient = &http.Client{Transport: base}
	c.Logger = nil
	return &retryablehttp.RoundTripper{Client: c}
}

// wrapStack is gobreaker around go-retryablehttp around x/time/rate, so that
// retries are paced too.
func wrapStack(tb testing.TB, base http.RoundTripper, limit int) http.RoundTripper {
	retrying := wrapRetryable(tb, wrapRate(tb, base, limit), 0)
	breaker := gobreaker.NewCircuitBreaker[*http.Response](gobreaker.Settings{})
	return roundTripFunc(func(req *http.Request) (*http.Response, error) {
		return breaker.Execute(func() (*http.Response, error) { return retrying.RoundTrip(req) })
	})
}

// wrapFailsafe composes its HTTP retry policy, which obeys Retry-After, a
// breaker for server errors and a smooth limiter. It has as many attempts as
// weir. It has no jitter, which would also shorten a Retry-After.
func wrapFailsafe(_ testing.TB, base http.RoundTripper, limit int) http.RoundTripper {
	policies := []failsafe.Policy[*http.Response]{
		failsafehttp.NewRetryPolicyBuilder().WithMaxAttempts(4).WithBackoff(time.Second, 30*time.Second).Build(),
		circuitbreaker.NewBuilder[*http.Response]().
			HandleIf(func(resp *http.Response, err error) bool { return err != nil || resp.StatusCode >= 500 }).
			WithFailureThresholdRatio(5, 10).Build(),
	}
	if limit > 0 {
		policies = append(policies,
			ratelimiter.NewSmoothBuilder[*http.Response](uint(limit), time.Second).WithMaxWaitTime(5*time.Minute).Build())
	}
	return failsafehttp.NewRoundTripper(base, policies...)
}

// wrapAWS runs the SDK's own retry middleware in adaptive mode, and reports a
// 429 to it as a service client would.
func wrapAWS(_ testing.TB, base http.RoundTripper, _ int) http.RoundTripper {
	attempts := awsretry.NewAttemptMiddleware(awsretry.NewAdaptiveMode(), func(req any) any { return req })
	send := middleware.FinalizeHandlerFunc(func(_ context.Context, in middleware.FinalizeInput) (
		out middleware.FinalizeOutput, _ middleware.Metadata, err error,
	) {
		resp, err := base.RoundTrip(in.Request.(*http.Request))
		if err == nil && resp.StatusCode == http.StatusTooManyRequests {
			discard(resp)
			err = &smithy.GenericAPIError{Code: "TooManyRequestsException"}
		}
		return middleware.FinalizeOutput{Result: resp}, middleware.Metadata{}, err
	})
	return roundTripFunc(func(req *http.Request) (*http.Response, error) {
		out, _, err := attempts.HandleFinalize(slowContext{req.Context()}, middleware.FinalizeInput{Request: req}, send)
		if err != nil {
			return nil, err
		}
		return out.Result.(*http.Response), nil
	})
}

// A slowContext makes each wait on it last a microsecond at least, as on a real
// clock. The AWS limiter sleeps for spans that round to zero, which would stop
// virtual time for good.
type slowContext struct{ context.Context }

func (c slowContext) Done() <-chan struct{} {
	time.Sleep(time.Microsecond)
	return c.Context.Done()
}

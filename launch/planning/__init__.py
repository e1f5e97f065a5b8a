"""From a request to a plan. planner.py has the steps, and kinds/ has a file for each kind of job."""
